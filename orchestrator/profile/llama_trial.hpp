// The trial under llama.cpp. On a few blocks, it compares the settings that a plan may change with
// the profile's, and it measures how llama.cpp works with the device.
#pragma once

#include "orchestrator/profile/host.hpp"

namespace shardprof {

/// Micro-batches and repacking bear on a plan only where there is a device beside the CPU.
enum class Compared { nothing, threads, all };

/// It returns nothing unless the jobs start a GGUF file's profile. If the trial fails, it returns a
/// warning. A device is measured even if nothing is compared. `between_passes` may be empty.
RowUpdates try_llama_cpp(const std::vector<Job>& jobs, const ProfileSetup& setup, ProfileHost& host,
                         Compared compared, const std::function<void()>& between_passes = {});

}  // namespace shardprof
