#pragma once

#include "worker/runtimes/runtime.hpp"
#include "worker/runtimes/torchscript/script/script_weights.hpp"

namespace shardprof {

/// Of TorchScript files, one per layer.
std::unique_ptr<Shard> load_script_shard(const std::vector<msg::LayerFile>& files,
                                         Weights weights = Weights::loaded);

}  // namespace shardprof
