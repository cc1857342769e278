#pragma once

#include <string>
#include <vector>

#include "common/hasher.hpp"
#include "orchestrator/io/files.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

struct SplitOptions {
  std::vector<TensorSpec> inputs;
  std::vector<std::string> at;
};

/// Adds all but the model that decides what `split_into` would write.
void hash_split(const SplitOptions& options, Hasher& hasher);

/// Has a worker cut the model, and writes the manifest. The layers of an earlier split of that
/// folder are replaced once the new ones are whole; a folder with other *.pt files is refused.
void split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                Spawner& spawner);

}  // namespace shardprof
