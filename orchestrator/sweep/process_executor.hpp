#pragma once

#include <string>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/sweep/executor.hpp"

namespace shardprof {

/// Runs each range of a folder's layers in a fresh worker process.
class ProcessExecutor final : public Executor {
 public:
  /// `context_bytes` is what each worker takes on the device beside its tensors.
  ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device,
                  std::uint64_t context_bytes);

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override;
  std::unique_ptr<RangeWorker> start(const LayerRange& range, const Bundle& inputs) override;

 private:
  Spawner& spawner_;
  const LayerFolder& model_;
  std::string device_;
  std::uint64_t context_bytes_;
  bool fills_caches_;
};

}  // namespace shardprof
