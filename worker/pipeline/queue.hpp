// A bounded queue of values from one stage to the next.
//
// Its slots are shared memory that is used in turn, so a steady stream allocates nothing and the
// receiver computes on a value where it lies. The socket says when a slot is full and when it is
// free again, and reports the other side's death.
#pragma once

#include <ATen/core/ivalue.h>
#include <array>
#include <map>
#include <vector>

#include "common/channel.hpp"
#include "common/error.hpp"

namespace shardprof {

/// The stage at the other end has gone.
class CutOff : public Error {
 public:
  CutOff() : Error("the neighbouring stage has ended") {}
};

using Slots = std::array<std::optional<SharedBuffer>, queue_slots>;

class QueueSender {
 public:
  explicit QueueSender(Channel channel) : channel_(std::move(channel)) {}

  /// Waits for a free slot, and copies the value into it.
  void send(const c10::IValue& value);

 private:
  Channel channel_;
  Slots slots_;
  std::size_t sent_ = 0;
};

class QueueReceiver {
 public:
  explicit QueueReceiver(Channel channel) : channel_(std::move(channel)) {}

  /// Waits for a value, which is valid until `release`.
  c10::IValue receive();
  void release();

 private:
  Channel channel_;
  Slots slots_;
  std::vector<SharedBuffer> outgrown_;  // a layer may have kept a view of one
  std::size_t received_ = 0;
};

/// A worker's ends of its queues.
struct Queues {
  std::map<msg::Queue, QueueReceiver> in;
  std::map<msg::Queue, QueueSender> out;
};

/// As the slowest stage meets them: waiting does not count, but waking a neighbour that waits does.
msg::HandOvers time_hand_overs(const msg::TimeHandOvers& request);

}  // namespace shardprof
