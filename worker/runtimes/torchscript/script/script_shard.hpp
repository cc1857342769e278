#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

/// Of TorchScript files, one per layer.
std::unique_ptr<Shard> load_script_shard(const std::vector<msg::LayerFile>& files);

}  // namespace shardprof
