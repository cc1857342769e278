#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/io/files.hpp"

namespace shardprof {

struct Cgroup {
  fs::path folder;
  bool version2 = false;

  /// The number in one of its files; empty if the file is absent or says "max".
  std::optional<std::uint64_t> number(const std::string& file) const;
};

/// The cgroups whose limits bind this process for that controller: its own and their ancestors.
/// Some may not exist, since a container sees only part of the tree.
std::vector<Cgroup> own_cgroups(const std::string& controller, const fs::path& root);

}  // namespace shardprof
