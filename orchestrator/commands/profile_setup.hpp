// What `profile` settles before it measures anything.
#pragma once

#include "orchestrator/commands/commands.hpp"

namespace shardprof {

struct ProfileSetup {
  LayerFolder model;
  LayerRange layers;
  std::map<int, SharedBundle> inputs;  // by the layer that they enter
  Results description;                 // of this run: all but its rows
};

/// `platform` is the part of the description that does not depend on the model.
ProfileSetup set_up_profile(const ProfileCommand& command, std::optional<int> asked_batch_size,
                            const Results& platform, const Results* earlier, Spawner& spawner,
                            Console& console);

}  // namespace shardprof
