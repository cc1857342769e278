// Shared memory that is written once and then never changes.
//
// A segment is a sealed memfd. It has no name, so it vanishes with the last process that holds it
// and takes no room in /dev/shm, and the kernel refuses any change after the seal, so a reader can
// trust what it has checked.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "common/error.hpp"
#include "common/os.hpp"
#include "common/tensors.hpp"

namespace boost::interprocess {
class mapped_region;  // NOLINT(readability-identifier-naming)
}

namespace shardprof {

/// A segment's bytes in this process. Copies share one mapping, which ends with the last of them.
class Mapping {
 public:
  explicit Mapping(std::shared_ptr<boost::interprocess::mapped_region> region);
  std::span<std::byte> bytes() const;

 private:
  std::shared_ptr<boost::interprocess::mapped_region> region_;
};

class Segment {
 public:
  struct Piece {
    std::size_t offset = 0;
    std::span<const std::byte> bytes;
  };
  /// Creates `size` bytes, which are zero outside the pieces, and seals them.
  static Segment publish(std::size_t size, const std::vector<Piece>& pieces);
  /// Takes over a descriptor from another process; throws unless it is a sealed segment.
  static Segment adopt(UniqueFd fd);

  Mapping map_read_only() const;
  /// Writable, but what is written stays in this process.
  Mapping map_copy_on_write() const;

  std::size_t size() const { return size_; }
  int fd() const { return fd_.get(); }

 private:
  Segment(UniqueFd fd, std::size_t size) : fd_(std::move(fd)), size_(size) {}

  UniqueFd fd_;
  std::size_t size_;
};

/// The exception: memory that two processes both write to. Only its size is sealed.
class SharedBuffer {
 public:
  static SharedBuffer create(std::size_t size);
  static SharedBuffer adopt(UniqueFd fd);

  std::span<std::byte> bytes() const { return mapping_.bytes(); }
  int fd() const { return fd_.get(); }

 private:
  SharedBuffer(UniqueFd fd, std::size_t size);

  UniqueFd fd_;
  Mapping mapping_;
};

// The values that pass from one layer to the next, in shared memory.
//
// Tensor data lies in one segment with its strides and aliasing intact, so the reader wraps it
// without a copy. Everything else (tuples, lists, dicts, numbers, None) is a small pickle that
// refers to the tensors by their place in `table`. Only workers read the pickle and the table.

using Bytes = std::vector<std::uint8_t>;

/// A run of the segment that one or more tensors view.
struct StorageLayout {
  std::uint64_t offset_bytes = 0;
  std::uint64_t size_bytes = 0;
};

struct TensorLayout {
  std::uint64_t storage = 0;
  /// The storage holds a pickle of the tensor, which strides cannot describe (sparse, quantized).
  bool pickled = false;
  bool mkldnn = false;  // it crosses as a dense tensor, and is converted back
  std::string dtype;
  Shape sizes;
  Shape strides;
  std::int64_t offset_elements = 0;
  bool wants_gradient = false;
};

struct BundleLayout {
  Bytes structure;
  std::vector<StorageLayout> storages;
  std::vector<TensorLayout> table;
  std::vector<TensorInfo> tensors;  // every tensor in order of appearance, for reports
};

struct Bundle {
  BundleLayout layout;
  Segment segment;
};

// How far each stage of a running pipeline has got. It lies in shared memory, so that the
// orchestrator can follow it without sending or waking anything.

/// A stage ticks as it starts a pass and as it ends it, so its count is odd while it computes.
class StageClocks {
 public:
  explicit StageClocks(std::size_t stages)
      : memory_(SharedBuffer::create(stages * sizeof(std::uint64_t))) {}
  explicit StageClocks(UniqueFd fd) : memory_(SharedBuffer::adopt(std::move(fd))) {}

  void tick(std::size_t stage) { ++count(stage); }
  std::uint64_t ticks(std::size_t stage) const { return count(stage); }
  int fd() const { return memory_.fd(); }

 private:
  std::atomic_ref<std::uint64_t> count(std::size_t stage) const {
    if (stage >= memory_.bytes().size() / sizeof(std::uint64_t)) throw Error("no such stage");
    return std::atomic_ref(reinterpret_cast<std::uint64_t*>(memory_.bytes().data())[stage]);
  }

  SharedBuffer memory_;
};

}  // namespace shardprof
