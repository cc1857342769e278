#pragma once

#include "fleet/net/letters.hpp"

namespace shardprof::fleet {

struct Host {
  std::string name;
  letter::Introduction self;
};

/// By rank.
using Hosts = std::vector<Host>;

/// Each rank's --host, else its hostname, numbered where several ranks have the same. Throws if two
/// would have one name.
Hosts name_hosts(const std::vector<letter::Introduction>& ranks);

/// Throws, listing the names that there are, if there is none.
int rank_of(const std::string& name, const Hosts& hosts);

}  // namespace shardprof::fleet
