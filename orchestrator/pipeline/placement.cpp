#include "orchestrator/pipeline/placement.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <utility>

#include "orchestrator/base/units.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {
namespace {

/// One CPU of every core, then a second of those that have one, and so on.
std::vector<int> best_first(const std::vector<Cpus>& cores) {
  std::multimap<std::size_t, int> ranked;
  for (const Cpus& core : cores) {
    std::size_t rank = 0;
    for (const int cpu : core) ranked.emplace(rank++, cpu);
  }
  std::vector<int> cpus;
  cpus.reserve(ranked.size());
  for (const auto& [rank, cpu] : ranked) cpus.push_back(cpu);
  return cpus;
}

void give_cpus(Placement& placement, const Hardware& hardware, bool take_turns, int ranks) {
  const std::vector<int> cpus = best_first(hardware.cores);
  std::size_t needed = 0;
  for (Place& place : placement.places) {
    for (int i = 0; i < place.threads; ++i) place.cpus.insert(cpus[needed++ % cpus.size()]);
  }
  const auto all = static_cast<double>(cpus.size());
  const auto usable = static_cast<std::size_t>(std::min(all, hardware.cpu_quota.value_or(all)));
  if (needed <= usable) {
    placement.shares_cores = needed > hardware.cores.size();
    return;
  }
  const auto fits_alone = [&](const Place& place) {
    return std::cmp_less_equal(ranks * place.threads, usable);
  };
  if (take_turns && std::ranges::all_of(placement.places, fits_alone)) return;
  const std::size_t stages = placement.places.size();
  placement.shortage = fmt::format(
      "{} with the profile's threads would take {}, but this machine allows {}; {}",
      counted(std::ssize(placement.places), ranks > 1 ? "rank" : "stage"),
      counted(static_cast<std::int64_t>(needed), "core"), usable,
      usable >= stages ? fmt::format("profile into a new file with --threads {}", usable / stages)
                       : fmt::format("profile with --threads 1 and verify with --stages {}",
                                     std::max<std::size_t>(usable / ranks, 1)));
}

void give_devices(Placement& placement, const Hardware& hardware, int ranks) {
  std::map<std::string, int> next;
  std::set<std::string> taken;
  for (const Place& place : placement.places) {
    if (place.device == "cpu" || place.device == device_kind(place.device)) continue;
    if (!taken.insert(place.device).second) {
      placement.shortage = "two stages are on " + place.device + "; give each its own";
    }
  }
  for (Place& place : placement.places) {
    const std::string kind = place.device;
    if (kind == "cpu" || kind != device_kind(kind)) continue;
    const int count = std::max(1, hardware.accelerators.at(kind));
    while (taken.contains(fmt::format("{}:{}", kind, next[kind]))) ++next[kind];
    if (next[kind] >= count) {
      placement.shortage =
          fmt::format("each {0} needs a device, but this machine has {1}; use fewer {0}s",
                      ranks > 1 ? "rank" : "stage", counted(count, kind + " device"));
    }
    place.device = fmt::format("{}:{}", kind, next[kind]++ % count);
  }
}

}  // namespace

Placement place_stages(std::vector<Place> wanted, const Hardware& hardware, bool take_turns,
                       int ranks) {
  Placement placement{std::move(wanted)};
  give_cpus(placement, hardware, take_turns, ranks);
  give_devices(placement, hardware, ranks);
  return placement;
}

}  // namespace shardprof
