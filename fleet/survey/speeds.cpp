#include "fleet/survey/speeds.hpp"

#include <fmt/format.h>

#include "fleet/survey/types.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::fleet {
namespace {

/// The fastest of its kind if the host is clearly slower, else null.
const HostRecord* better_than(const HostRecord& host, const std::vector<HostRecord>& hosts) {
  const HostRecord* fastest = &host;
  for (const HostRecord& other : hosts) {
    if (other.kind == host.kind && other.common_s && other.common_s < fastest->common_s)
      fastest = &other;
  }
  return fastest != &host && differ_in_speed(*host.common_s, *fastest->common_s) ? fastest
                                                                                 : nullptr;
}

/// Each keeps its best time, as noise only adds. One on which a layer fails gets none.
void time_common_layers(const std::vector<int>& ranks, const LayerRange& layers,
                        std::vector<HostRecord>& hosts, Leader& leader) {
  letter::Measure request{.rule = {.warmup_passes = 3, .max_time_s = 1, .sample_cap = 30},
                          .is_trial = true};
  for (int layer = layers.first; layer <= layers.last; ++layer) request.tasks.push_back({layer});
  std::map<int, letter::Measure> requests;
  for (const int rank : ranks) requests[rank] = request;
  std::map<int, std::map<LayerRange, double>> times_s;
  const auto hear = [&](int rank, const News& news) {
    for (const News::Measured& one : news.rows) {
      if (one.row.complete) times_s[rank][one.range] = one.row.in_stage_s();
    }
  };
  leader.ask(std::move(requests), Leader::Order::one_per_machine, {hear});
  for (const auto& [rank, by_layer] : times_s) {
    if (std::ssize(by_layer) < layers.size()) continue;
    double total_s = 0;
    for (const auto& [range, time_s] : by_layer) total_s += time_s;
    hosts[rank].common_s = std::min(total_s, hosts[rank].common_s.value_or(total_s));
  }
}

/// A host that is absent matters only for the rows that it has left in a faster one's file.
void warn_if_slow(const HostRecord& host, bool is_present, const std::vector<HostRecord>& hosts,
                  Console& console) {
  const HostRecord* fastest = better_than(host, hosts);
  if (fastest == nullptr || (!is_present && host.type != fastest->type)) return;
  console.warning(
      fmt::format("{} takes {:.0f}% longer than {} for the same layers, {}", host.name,
                  100 * (*host.common_s / *fastest->common_s - 1), fastest->name,
                  host.type == fastest->type
                      ? "yet shares its type, so the times of " + host.type +
                            " hold for neither; give it another --type"
                      : "so it is not of its type. If it was only busy, run again with --force"));
}

}  // namespace

void settle_types(std::vector<HostRecord>& hosts, int layers, Leader& leader, Console& console) {
  constexpr int most_rounds = 3;
  const LayerRange common = common_layers(layers);
  std::vector<int> untimed = leader.all_ranks();
  // A lone host is timed too, for those that join its folder later.
  std::erase_if(untimed, [&](int rank) { return hosts[rank].common_s.has_value(); });
  if (!untimed.empty()) {
    console.note(fmt::format("timing {} on {}, to compare hosts by", to_string(common),
                             counted(std::ssize(untimed), "host")));
  }
  // A host must be slow every time, and all of its kind get as many tries as it does.
  for (int round = 0; round < most_rounds && !untimed.empty(); ++round) {
    time_common_layers(untimed, common, hosts, leader);
    std::set<std::string> uneven;
    for (const HostRecord& host : hosts) {
      if (better_than(host, hosts) != nullptr) uneven.insert(host.kind);
    }
    std::erase_if(untimed, [&](int rank) { return !uneven.contains(hosts[rank].kind); });
  }
  assign_types(hosts);
  for (std::size_t i = 0; i < hosts.size(); ++i)
    warn_if_slow(hosts[i], i < leader.hosts().size(), hosts, console);
}

}  // namespace shardprof::fleet
