// Carries a pipeline's queue from one host to the next.
//
// To its stage, each half looks like the neighbouring stage of a pipeline on one machine
// (worker/pipeline/queue.hpp), so the worker knows nothing of MPI. Tensors go straight from a slot
// of the sender's queue into one of the receiver's, while both stages compute on others.
#pragma once

#include <array>
#include <deque>

#include "common/channel.hpp"
#include "fleet/net/world.hpp"

namespace shardprof::fleet {

using Slots = std::array<std::shared_ptr<SharedBuffer>, queue_slots>;

/// Sends what this host's stage gives.
class Outlet {
 public:
  Outlet(const World& world, int to, Channel stage)
      : world_(world), to_(to), stage_(std::move(stage)) {}

  /// Does what can be done without waiting. True if that was anything.
  bool advance();
  /// Readable when the stage has filled a slot; -1 once it has gone.
  int fd() const { return has_stage_ ? stage_.fd() : -1; }
  bool is_sending() const { return !under_way_.empty(); }
  int delivered() const { return queued_ - static_cast<int>(under_way_.size()); }

 private:
  void send(Packet packet);

  const World& world_;
  int to_;
  Channel stage_;
  bool has_stage_ = true;
  Slots slots_;
  int queued_ = 0;
  std::deque<std::pair<Transfer, Transfer>> under_way_;  // the layout and the tensors
};

/// Receives what this host's stage takes.
class Inlet {
 public:
  Inlet(const World& world, int from, Channel stage)
      : world_(world), from_(from), stage_(std::move(stage)) {}

  bool advance();
  /// Readable when the stage has freed a slot; -1 once it has gone.
  int fd() const { return has_stage_ ? stage_.fd() : -1; }
  /// Whether it waits for the network, and not only for the stage.
  bool has_free_slot() const { return queued_ - released_ < queue_slots; }

 private:
  bool begin_to_receive();

  const World& world_;
  int from_;
  Channel stage_;
  bool has_stage_ = true;
  Slots slots_;
  int queued_ = 0;
  int released_ = 0;
  // Of the value that is arriving:
  msg::Queued layout_;
  std::optional<Transfer> tensors_;
  int new_memory_ = -1;
};

/// Whether a receive from it would not block. False for -1.
bool is_readable(int fd);

}  // namespace shardprof::fleet
