// A stage's part in the steps of training, and the first step again without a pipeline.
#pragma once

#include <deque>

#include "worker/measure/trainer.hpp"
#include "worker/pipeline/queue.hpp"

namespace shardprof {

/// The model's inputs for the microbatch of that number, on the CPU.
using MakeMicrobatch = std::function<c10::IValue(int number)>;

class Steps {
 public:
  Steps(Shard& shard, Device& device, const std::vector<msg::LayerFile>& files,
        const msg::Stream& request, Queues& queues, MakeMicrobatch microbatch);

  /// Runs the next step, and adds its times. It ends once the later stages have ended it too.
  void run(StageClocks& clocks, msg::Streamed& reply);
  /// Of a forward and a backward pass, on its last input.
  double time_alone();

 private:
  bool is_last() const { return stage_ + 1 == schedule_.stages; }
  /// Each returns the seconds of its work.
  double forward(int number);
  double backward();
  double timed(const std::function<void()>& work);
  void add_up_tied(const msg::TiedWeight& tied);

  msg::Train schedule_;
  std::size_t stage_;
  std::vector<Action> actions_;
  Device& device_;
  Queues& queues_;
  MakeMicrobatch microbatch_;
  Trainer trainer_;
  int steps_ = 0;
  std::deque<Trainer::Held> held_;
  double loss_ = 0;
  c10::IValue last_input_;
  std::function<void()> tick_;
};

msg::FirstStep train_unsplit(const Runtime& runtime, const msg::TrainUnsplit& request,
                             const MakeMicrobatch& microbatch);

}  // namespace shardprof
