#pragma once

#include <string>

#include "orchestrator/io/files.hpp"

namespace shardprof {

/// In hexadecimal, as sha256sum prints it.
std::string sha256_of(const fs::path& path);

}  // namespace shardprof
