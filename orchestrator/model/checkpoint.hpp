// The weights that layer files refer to and do not hold.
#pragma once

#include <set>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

/// Downloads the checkpoint's files that those layers need and this machine lacks. Throws if there
/// is nowhere to get one.
void fetch_weights(const LayerFolder& model, const std::set<int>& layers, Console& console);

/// Changes when a file that the layer's weights are in does. On the hub, the layer's hash tells
/// that.
std::string checkpoint_stamp(const LayerFolder& model, const LayerInfo& layer);

/// Gives each layer's file the weights that it refers to. The files that are finished wait in
/// `progress` until all are, where a later call finds them.
void embed_weights(LayerFolder& model, const fs::path& progress, Console& console);

}  // namespace shardprof
