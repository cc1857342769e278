#pragma once

#include <cstdlib>
#include <string>

namespace shardprof {

/// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace shardprof
