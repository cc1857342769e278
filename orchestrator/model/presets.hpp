#pragma once

#include <optional>
#include <string>
#include <vector>

#include "orchestrator/io/files.hpp"

namespace shardprof {

struct Preset {
  fs::path file;
  std::vector<std::string> names;  // the first is the usual one
};

std::vector<Preset> all_presets();
std::optional<Preset> find_preset(const std::string& name);

}  // namespace shardprof
