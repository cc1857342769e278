#pragma once

#include <string>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/sweep/executor.hpp"

namespace shardprof {

/// Runs each range of a folder's layers in a fresh worker process.
class ProcessExecutor final : public Executor {
 public:
  ProcessExecutor(Spawner& spawner, const LayerFolder& model, std::string device);

  std::uint64_t expected_weights_bytes(const LayerRange& range) const override;
  std::unique_ptr<RangeWorker> start(const LayerRange& range, const Bundle& inputs) override;

 private:
  Spawner& spawner_;
  const LayerFolder& model_;
  std::string device_;
};

}  // namespace shardprof
