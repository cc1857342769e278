#pragma once

#include <string>
#include <vector>

#include "orchestrator/io/files.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

struct SplitOptions {
  std::vector<TensorSpec> inputs;
  std::string inputs_file;
  std::vector<std::string> at;
  std::string granularity;
};

/// Has a worker cut the model, and writes the manifest. The layers of an earlier split of that
/// folder are replaced once the new ones are whole; a folder with other *.pt files is refused.
Manifest split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                    Spawner& spawner);

}  // namespace shardprof
