#include "fleet/lead/hosts.hpp"

#include <fmt/format.h>

namespace shardprof::fleet {

Hosts name_hosts(const std::vector<letter::Introduction>& ranks) {
  const auto own_name = [](const letter::Introduction& self) {
    return self.name.empty() ? self.hostname : self.name;
  };
  std::map<std::string, int> seen;
  Hosts hosts;
  for (const letter::Introduction& self : ranks) {
    std::string name = own_name(self);
    if (std::ranges::count(ranks, name, own_name) > 1) name += fmt::format("-{}", seen[name]++);
    if (std::ranges::count(hosts, name, &Host::name) > 0) {
      throw UsageError("two ranks would be called " + name + "; give one another name with --host");
    }
    hosts.push_back({name, self});
  }
  return hosts;
}

int rank_of(const std::string& name, const Hosts& hosts) {
  const auto found = std::ranges::find(hosts, name, &Host::name);
  if (found != hosts.end()) return static_cast<int>(found - hosts.begin());
  throw UsageError(
      fmt::format("no rank runs on {}, only on {}; start one there, or name one with --host", name,
                  join(hosts, ", ", std::mem_fn(&Host::name))));
}

}  // namespace shardprof::fleet
