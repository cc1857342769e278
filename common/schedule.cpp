#include "common/schedule.hpp"

#include <optional>
#include <utility>

namespace shardprof {
namespace {

using ActionKind = Action::Kind;

// Each host has three resources: its device, its link to the next host, and that to the one before.
int device_of(int host) { return 3 * host; }
int link_after(int host) { return 3 * host + 1; }
int link_before(int host) { return 3 * host + 2; }

int append(std::vector<Action>& actions, const Action& action) {
  actions.push_back(action);
  return static_cast<int>(actions.size()) - 1;
}

/// Builds a step's list in such an order that no action waits for a later one.
class StepList {
 public:
  explicit StepList(const StepShape& step)
      : step_(step), hosts_(step.hosts), arrivals_(2UL * step.stages() * step.microbatches) {
    for (int host = 0; host < step.hosts; ++host) hosts_[host].passes = passes_of(step, host);
    for (int item = 0; item < step.microbatches; ++item) {
      arrival(ActionKind::forward, 0, item) = Action::none;
      arrival(ActionKind::backward, step.stages() - 1, item) = Action::none;
    }
  }

  /// Adds a host's passes until one needs something that has not been sent yet. It returns whether
  /// there were any.
  bool add_passes(int host) {
    Progress& own = hosts_[host];
    const std::size_t before = own.done;
    for (; own.done < own.passes.size(); ++own.done) {
      const Action& pass = own.passes[own.done];
      const std::optional<int> input = arrival(pass.kind, pass.stage, pass.item);
      if (!input) break;
      add(pass.kind, pass.stage, pass.item, *input);
      const bool is_forward = pass.kind == ActionKind::forward;
      const int to = pass.stage + (is_forward ? 1 : -1);
      if (to < 0 || to == step_.stages()) continue;
      // Of two hosts, each is also the next after the other.
      const int link = is_forward || step_.hosts == 2 ? link_after(host) : link_before(host);
      arrival(pass.kind, to, pass.item) =
          append(actions_, {is_forward ? ActionKind::transfer : ActionKind::gradient_transfer,
                            std::min(pass.stage, to), pass.item, link, own.last});
    }
    return own.done > before;
  }

  /// The exchange begins when all the holders are ready.
  void add_exchange(const Holders& holders, int item) {
    const auto first = static_cast<int>(holders.front());
    for (const std::size_t other : holders) add(ActionKind::wait, first, item, hosts_[other].last);
    const int ready = hosts_[first].last;
    for (const std::size_t host : holders)
      add(ActionKind::exchange, static_cast<int>(host), item, ready);
  }

  void add(ActionKind kind, int stage, int item = 0, int after = Action::none) {
    const int host = stage % step_.hosts;
    hosts_[host].last = append(actions_, {kind, stage, item, device_of(host), after});
  }

  std::vector<Action> take() { return std::move(actions_); }

 private:
  struct Progress {
    std::vector<Action> passes;
    std::size_t done = 0;
    int last = Action::none;
  };

  /// Returns the transfer that brings a pass its input, once that is in the list.
  std::optional<int>& arrival(ActionKind pass, int stage, int item) {
    return arrivals_[(2 * stage + (pass == ActionKind::forward ? 0 : 1)) * step_.microbatches +
                     item];
  }

  StepShape step_;
  std::vector<Progress> hosts_;
  std::vector<std::optional<int>> arrivals_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<Action> pass_actions(int batches, int stages) {
  std::vector<Action> actions;
  for (int batch = 0; batch < batches; ++batch) {
    int before = Action::none;
    for (int stage = 0; stage < stages; ++stage) {
      // What returns from the last stage is a few ids, which do not keep a link busy.
      const int link = stage + 1 < stages ? link_after(stage) : Action::none;
      before = append(actions, {ActionKind::forward, stage, batch, device_of(stage), before});
      before = append(actions, {ActionKind::transfer, stage, batch, link, before});
    }
  }
  return actions;
}

// A host goes forward until it holds all that it may, and then needs a backward pass before each
// forward one. It takes as many microbatches as there are hosts through each of its stages in turn.
std::vector<Action> passes_of(const StepShape& step, int host) {
  const auto [schedule, microbatches, hosts, own] = step;
  const int count = microbatches * own;
  const int held = schedule == Schedule::interleaved
                       ? std::min((own - 1) * hosts + 2 * (hosts - host) - 1, count)
                       : microbatches_held(schedule, microbatches, hosts - host);
  std::vector<Action> passes;
  for (int forward = 0, backward = 0; backward < count;) {
    const bool is_forward = forward < std::min(backward + held, count);
    const int number = is_forward ? forward++ : backward++;
    const int turn = number / hosts % own;
    passes.push_back({is_forward ? ActionKind::forward : ActionKind::backward,
                      host + hosts * (is_forward ? turn : own - 1 - turn),
                      number / (hosts * own) * hosts + number % hosts});
  }
  return passes;
}

std::vector<Action> step_actions(const StepShape& step, const std::vector<Holders>& tied) {
  StepList list(step);
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    for (int host = 0; host < step.hosts; ++host) has_grown |= list.add_passes(host);
  }
  for (int item = 0; item < std::ssize(tied); ++item) list.add_exchange(tied[item], item);
  for (int stage = 0; stage < step.stages(); ++stage) {
    list.add(ActionKind::all_reduce, stage);
    list.add(ActionKind::optimizer, stage);
  }
  return list.take();
}

}  // namespace shardprof
