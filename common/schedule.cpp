#include "common/schedule.hpp"

namespace shardprof {
namespace {

using ActionKind = Action::Kind;

// Each stage has three resources: its device, and the two directions of the link to the next stage.
int device_of(int stage) { return 3 * stage; }
int link_after(int stage) { return 3 * stage + 1; }
int link_back_to(int stage) { return 3 * stage + 2; }

int append(std::vector<Action>& actions, const Action& action) {
  actions.push_back(action);
  return static_cast<int>(actions.size()) - 1;
}

/// Builds a step's list in such an order that no action waits for a later one.
class StepList {
 public:
  StepList(int microbatches, int stages) : microbatches_(microbatches), stages_(stages) {
    stages_.front().inputs.assign(microbatches, Action::none);
    stages_.back().gradients.assign(microbatches, Action::none);
  }

  bool has_all_passes() const { return stages_.front().backward == microbatches_; }

  /// A stage goes forward until it holds all that it may, and then needs a backward pass before
  /// each forward one. This adds its passes until one needs something that has not been sent yet.
  void add_passes(int stage, int held) {
    Progress& own = stages_[stage];
    while (own.backward < microbatches_) {
      if (own.forward < std::min(own.backward + held, microbatches_)) {
        if (own.forward == std::ssize(own.inputs)) return;
        const int item = own.forward++;
        add(ActionKind::forward, stage, item, own.inputs[item]);
        if (stage + 1 == std::ssize(stages_)) continue;
        stages_[stage + 1].inputs.push_back(
            append(actions_, {ActionKind::transfer, stage, item, link_after(stage), own.last}));
      } else {
        if (own.backward == std::ssize(own.gradients)) return;
        const int item = own.backward++;
        add(ActionKind::backward, stage, item, own.gradients[item]);
        if (stage == 0) continue;
        stages_[stage - 1].gradients.push_back(append(
            actions_,
            {ActionKind::gradient_transfer, stage - 1, item, link_back_to(stage - 1), own.last}));
      }
    }
  }

  /// The exchange begins when all the holders are ready.
  void add_exchange(const Holders& holders, int item) {
    const auto first = static_cast<int>(holders.front());
    for (const std::size_t other : holders) add(ActionKind::wait, first, item, stages_[other].last);
    const int ready = stages_[first].last;
    for (const std::size_t stage : holders)
      add(ActionKind::exchange, static_cast<int>(stage), item, ready);
  }

  void add(ActionKind kind, int stage, int item = 0, int after = Action::none) {
    stages_[stage].last = append(actions_, {kind, stage, item, device_of(stage), after});
  }

  std::vector<Action> take() { return std::move(actions_); }

 private:
  struct Progress {
    int forward = 0;
    int backward = 0;
    int last = Action::none;
    // These are the transfers that bring it each microbatch, and each gradient.
    std::vector<int> inputs;
    std::vector<int> gradients;
  };

  int microbatches_;
  std::vector<Progress> stages_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<Action> pass_actions(int batches, int stages, bool is_relayed) {
  std::vector<Action> actions;
  for (int batch = 0; batch < batches; ++batch) {
    int before = Action::none;
    for (int stage = 0; stage < stages; ++stage) {
      // What returns from the last stage is a few ids, which do not keep a link busy.
      const int link = stage + 1 < stages ? link_after(stage) : Action::none;
      before = append(
          actions, {ActionKind::forward, stage, batch, is_relayed ? 0 : device_of(stage), before});
      before = append(actions, {ActionKind::transfer, stage, batch, is_relayed ? 0 : link, before});
    }
  }
  return actions;
}

std::vector<Action> step_actions(Schedule schedule, int microbatches, int stages,
                                 const std::vector<Holders>& tied) {
  StepList list(microbatches, stages);
  while (!list.has_all_passes()) {
    for (int stage = 0; stage < stages; ++stage)
      list.add_passes(stage, microbatches_held(schedule, microbatches, stages - stage));
  }
  for (int item = 0; item < std::ssize(tied); ++item) list.add_exchange(tied[item], item);
  for (int stage = 0; stage < stages; ++stage) {
    list.add(ActionKind::all_reduce, stage);
    list.add(ActionKind::optimizer, stage);
  }
  return list.take();
}

}  // namespace shardprof
