#pragma once

#include <cstdint>

#include "orchestrator/io/files.hpp"
#include "orchestrator/io/yaml.hpp"

namespace shardprof {

/// The hardware and OS, for `system` in a results file.
yaml::Node describe_machine();

/// What this process could still use without swapping, within its cgroups' limits. `root` holds
/// proc/ and sys/.
std::uint64_t available_memory_bytes(const fs::path& root = "/");

/// Raises the limit on open files as far as is allowed, and returns it.
std::uint64_t raise_open_file_limit();

}  // namespace shardprof
