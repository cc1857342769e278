#pragma once

#include "fleet/net/letters.hpp"
#include "fleet/net/world.hpp"

namespace shardprof::fleet {

/// Waits without spinning. Throws `Interrupted`.
void wait_for(Transfer transfer);

/// Whatever has arrived with that tag, if anything has.
std::optional<std::pair<int, Buffer>> take(const World& world, int from, Tag tag);

Transfer post(const World& world, int to, const Letter& letter);
/// With its sender.
std::optional<std::pair<int, Letter>> take_letter(const World& world, int from);

/// All ranks call it first. On rank 0 it throws unless they run one release.
void check_versions(const World& world);

}  // namespace shardprof::fleet
