// The order in which a stage works through the microbatches of a training step. The planner plays
// it, and the stages of `verify` follow it.
#pragma once

#include <algorithm>
#include <cstdint>

namespace shardprof {

enum class Schedule { one_f_one_b, gpipe };

/// How many microbatches' activations a stage holds at once. `stages_left` counts itself too.
constexpr int microbatches_held(Schedule schedule, int microbatches, int stages_left) {
  return schedule == Schedule::gpipe ? microbatches : std::min(microbatches, stages_left);
}

struct ScheduledPass {
  bool is_backward = false;
  int microbatch = 0;
};

/// One of a stage's 2 x `microbatches` passes. It goes forward until it holds all that it may, and
/// from then on needs a backward pass before each forward one.
constexpr ScheduledPass scheduled_pass(int index, int microbatches, int held) {
  if (index < held) return {false, index};
  if (index >= 2 * microbatches - held) return {true, index - microbatches};
  const int pair = (index - held) / 2;
  return (index - held) % 2 == 0 ? ScheduledPass{true, pair} : ScheduledPass{false, held + pair};
}

/// Stages add up a tied weight's gradients in pieces of this size, so their queues stay small.
constexpr std::int64_t exchange_piece_bytes = 4 << 20;

}  // namespace shardprof
