// Which links are measured, and what they say of each host.
#pragma once

#include "orchestrator/fleet/inventory.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/fleet/world.hpp"

namespace shardprof::fleet {

/// The ranks of each link to measure: every rank with the next three on other hosts, which is all
/// pairs of up to seven. Ranks of one host are paired only if there is no other.
std::set<std::pair<int, int>> pairs_to_probe(const Hosts& hosts);

/// The host's own end of its links. A link is as slow as its slower end, so that is the best of
/// them. Empty if it has none.
std::optional<rpc::LinkFigures> own_end(const std::string& host, const std::vector<Link>& links);

/// Those that are far slower than their ends explain, as behind a shared uplink.
std::vector<Link> unexplained_links(const std::vector<Link>& links);

bool share_a_cpu(const rpc::Introduction& a, const rpc::Introduction& b);

/// Whether most round trips took far longer than the quickest.
bool is_unsteady(const rpc::LinkFigures& link);

/// The latency is half the median round trip of a few bytes. The bandwidth is that of the slower
/// direction, by the median of messages long enough to outlast any burst that the link allows.
rpc::LinkFigures probe_link(const World& world, const rpc::ProbeLink& request, LeaderHooks& hooks);

}  // namespace shardprof::fleet
