#pragma once

#include "worker/runtimes/runtime.hpp"
#include "worker/runtimes/torchscript/script/script_weights.hpp"

namespace shardprof {

/// Of TorchScript files, one per layer.
std::unique_ptr<Shard> load_script_shard(const std::vector<msg::LayerFile>& files,
                                         Weights weights = Weights::loaded);

/// The module takes what the first layer does. A decoder's takes the later layers' caches too.
void join_scripts(const msg::JoinLayers& request);

}  // namespace shardprof
