// A schedule is a list of actions. The planner simulates the list, and the stages of `verify` run
// it.
//
// Each resource takes its actions one at a time, in the order of the list. An action may also wait
// for one earlier action of another resource.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace shardprof {

struct Action {
  enum class Kind : std::uint8_t {
    forward,
    backward,
    transfer,           // The stage's output goes to the next stage, or from the last to the first.
    gradient_transfer,  // The gradient of that output comes back over the same link.
    wait,               // It takes no time of its own.
    exchange,           // The stages that hold a tied weight add up its gradients.
    all_reduce,
    optimizer,
  };
  static constexpr int none = -1;

  Kind kind = Kind::forward;
  int stage = 0;
  int item = 0;         // The microbatch, or for an exchange the tied weight.
  int resource = none;  // An action with none only delays those that wait for it.
  int after = none;     // The place in the list of the action that it waits for.
};

/// Takes so many batches through the stages, one after another.
std::vector<Action> pass_actions(int batches, int stages);

enum class Schedule { one_f_one_b, gpipe, interleaved };

/// These are the schedules' names in flags and files, in the same order.
constexpr std::array<std::string_view, 3> schedule_names{"1f1b", "gpipe", "interleaved"};

/// With one stage on each host, returns how many microbatches' activations a stage holds at once.
/// `stages_left` counts that stage and all later ones.
constexpr int microbatches_held(Schedule schedule, int microbatches, int stages_left) {
  return schedule == Schedule::gpipe ? microbatches : std::min(microbatches, stages_left);
}

/// Stage i of a step runs on host i % `hosts`. Only the interleaved schedule has more stages than
/// hosts, and its microbatches are a multiple of the hosts.
struct StepShape {
  Schedule schedule = Schedule::one_f_one_b;
  int microbatches = 0;
  int hosts = 0;
  int stages_per_host = 1;

  int stages() const { return hosts * stages_per_host; }
  bool operator==(const StepShape&) const = default;
};

/// Lists one host's forward and backward passes, in the order in which it takes them.
std::vector<Action> passes_of(const StepShape& step, int host);

/// The hosts that hold one tied weight, in order.
using Holders = std::vector<std::size_t>;

/// Lists one step of training. A host's first stage does its part in an exchange.
std::vector<Action> step_actions(const StepShape& step, const std::vector<Holders>& tied);

/// Stages add up a tied weight's gradients in pieces of this size, so their queues stay small.
constexpr std::int64_t exchange_piece_bytes = 4 << 20;

}  // namespace shardprof
