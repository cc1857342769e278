#pragma once

#include "orchestrator/commands/profile_setup.hpp"

namespace shardprof {

/// The libraries that the command names, else those that the profile was taken with.
std::vector<std::string> libraries_for(const VerifyCommand& command, const Results& profile);

/// The layers and inputs that were profiled. Throws if they are gone or have changed.
ProfileSetup find_profiled_model(const VerifyCommand& command, const Results& profile,
                                 Spawner& spawner, Console& console);

}  // namespace shardprof
