// A host's part in the steps of training, and the first step again without a pipeline.
#pragma once

#include <deque>

#include "worker/measure/trainer.hpp"
#include "worker/pipeline/queue.hpp"

namespace shardprof {

/// The model's inputs for the microbatch of that number, on the CPU.
using MakeMicrobatch = std::function<c10::IValue(int number)>;

class Steps {
 public:
  Steps(Device& device, const msg::Stream& request, Queues& queues, MakeMicrobatch microbatch);

  /// Gives the host its next stage, whose shard is of those files.
  void add_stage(Shard& shard, const std::vector<msg::LayerFile>& files);
  /// Runs the next step, and adds each stage's times. It ends once the later hosts have ended it
  /// too.
  void run(StageClocks& clocks, std::vector<msg::Streamed>& replies);

 private:
  struct Stage {
    std::size_t number = 0;
    bool is_last = false;
    std::unique_ptr<Trainer> trainer;
    std::deque<Trainer::Held> held;
  };

  /// Each returns the seconds of its work.
  double forward(Stage& stage, int number);
  double backward(Stage& stage);
  double timed(const std::function<void()>& work);
  void add_up_tied(const msg::TiedWeight& tied);

  msg::Train train_;
  std::size_t host_;
  std::vector<Action> actions_;
  Device& device_;
  Queues& queues_;
  MakeMicrobatch microbatch_;
  std::deque<Stage> stages_;
  int steps_ = 0;
  double loss_ = 0;
  std::function<void()> tick_;
};

msg::FirstStep train_unsplit(const Runtime& runtime, const msg::TrainUnsplit& request,
                             const MakeMicrobatch& microbatch);

}  // namespace shardprof
