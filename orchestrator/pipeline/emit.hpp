// A plan's stages as modules that run without shardprof. Their folder has a file for each stage,
// `stages.json`, whose keys are in docs/formats.md, and the example `run.py`, which a later plan
// leaves as it is.
#pragma once

#include "orchestrator/plan/workloads/pipeline.hpp"
#include "orchestrator/profile/setup.hpp"

namespace shardprof {

/// Throws if that would replace anything but the stages of an earlier plan.
void check_stage_folder(const fs::path& folder);

/// `setup` is of the model that was profiled.
void emit_stages(const fs::path& folder, const Pipeline& pipeline, const ProfileSetup& setup,
                 Spawner& spawner, Console& console);

struct EmittedStages {
  struct One {
    fs::path file;
    std::string host;
    LayerRange layers;
  };
  fs::path folder;
  std::string model_hash;
  std::map<std::string, std::string> checkpoint;  // as in the settings of results
  std::vector<One> stages;

  static EmittedStages read(const fs::path& folder);

  /// Whether they were written from the model that has this description.
  bool are_of(const Results& description) const;
  /// For a worker to load in place of that stage's layers.
  msg::LayerFile file_of(std::size_t stage, const LayerFolder& model) const;
};

}  // namespace shardprof
