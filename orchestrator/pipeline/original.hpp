// Compares the layers with the model that they were made from, as its own library loads and runs
// it.
//
// A pipeline's outputs are checked against its layers in a chain, so a fault that the layers
// themselves have shows only here.
#pragma once

#include "orchestrator/profile/setup.hpp"

namespace shardprof {

struct OriginalCheck {
  std::string obstacle;    // why the two could not be compared; empty if they were
  std::string difference;  // empty if there is none
};

/// What a pipeline has done.
struct PipelineOutputs {
  msg::Tokens prompts;  // these two are empty except in generation
  msg::Tokens tokens;
  std::string device;  // of its first stage
};

/// In generation, the model must pick the first user's tokens. Otherwise it must give what the
/// layers give for the profile's inputs.
OriginalCheck check_against_original(ModelSource original, const ProfileSetup& setup,
                                     const PipelineOutputs& outputs, double timeout_s,
                                     Spawner& spawner, Console& console);

}  // namespace shardprof
