#pragma once

#include <string>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/profile/executor.hpp"
#include "orchestrator/profile/timeline.hpp"

namespace shardprof {

/// Runs each range of a folder's layers in a fresh worker process.
class ProcessExecutor final : public Executor {
 public:
  /// `context_bytes` is what each worker takes on the device beside its tensors.
  ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                  std::uint64_t context_bytes, SweepLog& log);

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override;
  void preload(const std::vector<LayerRange>& ranges) override;
  std::unique_ptr<RangeWorker> start(const LayerRange& range,
                                     const std::vector<Workload>& workloads,
                                     const Bundle& inputs) override;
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
