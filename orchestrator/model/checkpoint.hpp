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

/// Tells the contents of a checkpoint's file from other contents, wherever and whenever it was
/// saved. A large file is sampled, as reading a large model whole would take minutes.
std::string digest_of_weights(const fs::path& file);

/// Of the files that the layer reads its weights from and that are on this machine, by their names.
std::map<std::string, std::string> checkpoint_digests(const LayerFolder& model,
                                                      const LayerInfo& layer);

/// Gives each layer's file the weights that it refers to. The files that are finished wait in
/// `progress` until all are, where a later call finds them.
void embed_weights(LayerFolder& model, const fs::path& progress, Console& console);

}  // namespace shardprof
