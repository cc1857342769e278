#pragma once

#include "worker/runtimes/runtime.hpp"

namespace shardprof {

/// Of .pt2 files, one per layer.
std::unique_ptr<Shard> load_compiled_shard(const std::vector<msg::LayerFile>& files);

}  // namespace shardprof
