#pragma once

#include <string>

#include "orchestrator/base/machine.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/profile/executor.hpp"
#include "orchestrator/profile/timeline.hpp"

namespace shardprof {

/// A worker that can also run pass after pass, side by side with others; see `msg::Loop`.
class LoopWorker : public RangeWorker {
 public:
  /// After its first pass, so that it has its threads.
  virtual void pin_to(const Cpus& cpus) = 0;
  virtual void begin_loop(const msg::Loop& request, const StageClocks& clocks) = 0;
  /// Readable when the loop has ended, or the worker has.
  virtual int fd() const = 0;
  virtual double end_loop() = 0;
};

/// Runs each range of a folder's layers in a fresh worker process.
class ProcessExecutor final : public Executor {
 public:
  /// `context_bytes` is what each worker takes on the device beside its tensors.
  ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                  std::uint64_t context_bytes, SweepLog& log);

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override;
  std::vector<std::string> describe_work(const std::vector<int>& layers) override;
  void preload(const std::vector<LayerRange>& ranges) override;
  std::unique_ptr<RangeWorker> start(const LayerRange& range,
                                     const std::vector<Workload>& workloads,
                                     const Bundle& inputs) override {
    return start_looping(range, workloads, inputs);
  }
  std::unique_ptr<LoopWorker> start_looping(const LayerRange& range,
                                            const std::vector<Workload>& workloads,
                                            const Bundle& inputs);
  SharedBundle make_up_outputs(int layer, const Workload& workload, const Bundle& inputs) override;
  void evict(std::uint64_t bytes) override;

  /// In a worker of its own. Throws `WorkerFailure`.
  msg::Inspected inspect(const LayerRange& range, const Workload& workload, const Bundle& inputs,
                         bool operators, bool tensors);

 private:
  msg::Load load_of(const LayerRange& range, const std::vector<Workload>& workloads,
                    const Bundle& inputs) const;

  Spawner& spawner_;
  const LayerFolder& model_;
  std::string device_;
  std::uint64_t context_bytes_;
  SweepLog& log_;
  bool fills_caches_;
  std::unique_ptr<Worker> evictor_;

  struct Preloaded {
    std::unique_ptr<Worker> worker;
    std::size_t track = 0;
    std::exception_ptr failure;
  };
  std::map<LayerRange, Preloaded> preloaded_;
};

}  // namespace shardprof
