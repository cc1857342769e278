#pragma once

#include "fleet/net/letters.hpp"
#include "fleet/net/world.hpp"
#include "fleet/rank/uplink.hpp"

namespace shardprof::fleet {

/// The latency is half the median round trip of a few bytes. The bandwidth is that of the slower
/// direction, by the median of messages long enough to outlast any burst that the link allows.
letter::LinkFigures probe_link(const World& world, const letter::ProbeLink& request,
                               Uplink& uplink);

}  // namespace shardprof::fleet
