#include "orchestrator/system/cgroup.hpp"

#include <algorithm>
#include <fstream>

#include "common/text.hpp"

namespace shardprof {

std::optional<std::uint64_t> Cgroup::number(const std::string& file) const {
  std::ifstream stream(folder / file);
  std::uint64_t value = 0;
  return stream >> value ? std::optional(value) : std::nullopt;
}

std::vector<Cgroup> own_cgroups(const std::string& controller, const fs::path& root) {
  std::vector<Cgroup> groups;
  std::ifstream memberships(root / "proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    // "4:memory:/a/b" in version 1, "0::/a/b" in version 2.
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    const bool version2 = fields[1].empty();
    if (!version2 && std::ranges::count(split(fields[1], ','), controller) == 0) continue;
    fs::path folder = root / "sys/fs/cgroup" / fields[1];
    groups.push_back({folder, version2});
    const fs::path path = line.substr(fields[0].size() + fields[1].size() + 2);
    for (const fs::path& part : path.relative_path()) groups.push_back({folder /= part, version2});
  }
  return groups;
}

}  // namespace shardprof
