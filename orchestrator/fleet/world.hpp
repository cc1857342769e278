// The ranks of this job, and bytes between them. Nothing else includes mpi.h.
//
// No call here blocks, since MPI waits by spinning, and a rank that spins slows the workers beside
// it. Callers ask again after a `Backoff`; data moves only while somebody asks.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

namespace shardprof::fleet {

/// Bytes of one kind arrive in the order in which they were sent.
enum class Tag { version, message, probe, layout, tensors };

/// Each lane between two ranks has its own pair of the last two.
inline Tag in_lane(Tag tag, int lane) { return static_cast<Tag>(static_cast<int>(tag) + 2 * lane); }

constexpr int any_rank = -1;

/// Bytes in use by a transfer, and what keeps them alive.
struct Buffer {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;

  static Buffer of_size(std::size_t size);
  static Buffer copy_of(std::span<const std::byte> bytes);
};

/// A send or receive under way. If it is dropped unfinished, its buffer is kept for ever.
class Transfer {
 public:
  struct State;
  explicit Transfer(std::unique_ptr<State> state);
  Transfer(Transfer&&) noexcept;
  Transfer& operator=(Transfer&&) = delete;
  ~Transfer();

  bool is_done();

 private:
  std::unique_ptr<State> state_;
};

class World {
 public:
  /// Starts MPI. Workers should descend from processes that were started before this, as some
  /// networks' drivers do not survive a fork.
  World();
  World(const World&) = delete;
  World& operator=(const World&) = delete;
  ~World() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }

  Transfer send(int to, Tag tag, Buffer buffer) const;
  /// Is not done before the other rank has begun to receive it.
  Transfer hand(int to, Tag tag, Buffer buffer) const;
  Transfer receive(int from, Tag tag, Buffer buffer) const;

  struct Arrival {
    int from = 0;
    std::size_t bytes = 0;
  };
  /// What is next to be received, if anything is.
  std::optional<Arrival> peek(int from, Tag tag) const;

  /// Ends MPI, and waits for the other ranks to do so. Without it, mpirun ends them.
  void finish() const;

 private:
  int rank_ = 0;
  int size_ = 0;
};

/// Such as "Open MPI v5.0.8". It needs no `World`.
std::string mpi_version();

}  // namespace shardprof::fleet
