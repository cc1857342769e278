// What `profile` settles before it measures anything.
#pragma once

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/sweep/sweep.hpp"

namespace shardprof {

struct ProfileSetup {
  LayerFolder model;
  LayerRange layers;
  std::string device;
  std::map<int, SharedBundle> inputs;  // by the layer that they enter
  Results description;                 // of this run: all but its rows
};

ProfileSetup set_up_profile(const ProfileCommand& command, const Results* earlier, Spawner& spawner,
                            Console& console);

SweepSettings sweep_settings(const ProfileCommand& command);

}  // namespace shardprof
