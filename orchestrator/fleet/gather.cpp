#include "orchestrator/fleet/gather.hpp"

#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/fleet/types.hpp"
#include "orchestrator/profile/checks.hpp"

namespace shardprof::fleet {

void RowCollector::receive(const std::string& host, ResultsStore& store, RowUpdates updates) {
  std::vector<std::string> announcements;
  for (auto& [range, as_layer, row] : updates.rows) {
    row.host = host;
    if (!row.complete || !finished_.emplace(host, range).second) continue;
    announcements.push_back(fmt::format("{} on {}: {}, {}", to_string(range), host,
                                        format_seconds(row.time_s),
                                        format_bytes(row.memory_mb * 1e6)));
  }
  for (RowUpdates::Failed& failure : updates.failures) failure.cause += " (on " + host + ")";
  const bool has_failed = !updates.failures.empty();
  has_failures_ =
      has_failures_ || !std::ranges::all_of(updates.failures, &RowUpdates::Failed::too_large);
  store.put(std::move(updates));
  changed_.insert(&store);
  pacer_.note_change();
  if (has_failed || !announcements.empty()) pacer_.save();
  for (const std::string& line : announcements) console_.note(line);
}

void RowCollector::save_if_due(bool is_quiet) {
  // Passes on this machine may leave no pause for longer than this.
  constexpr SavePacer::Seconds overdue{5};
  pacer_.save_if_due(is_quiet ? SavePacer::Seconds(0) : -overdue);
}

void RowCollector::save() {
  for (ResultsStore* store : changed_) store->save();
  changed_.clear();
}

namespace {

/// A host that has moved to another type, as a slow one is told to, no longer speaks for this one.
void outdate_rows_of_moved_hosts(DeviceGroup& group, const std::vector<HostRecord>& hosts,
                                 Console& console) {
  if (group.store.saved() == nullptr) return;
  std::set<LayerRange> layers;
  for (const auto& [range, row] : group.store.saved()->layer_rows) {
    const auto host = std::ranges::find(hosts, row.host, &HostRecord::name);
    if (host != hosts.end() && host->type != group.type && !row.outdated) layers.insert(range);
  }
  if (layers.empty()) return;
  console.note(fmt::format("outdating {} of {}, from hosts that are now of another type",
                           counted(std::ssize(layers), "row"), group.type));
  group.store.outdate(layers, {});
}

/// The rank that began the job's row, if it is here: a row should be of one host.
std::optional<int> begun_by(const Job& job, const DeviceGroup& group,
                            const std::vector<HostRecord>& hosts) {
  if (job.samples == Samples{}) return std::nullopt;
  const Rows& rows = group.store.saved()->layer_rows;
  const auto row = rows.find(job.range);
  const auto found = std::ranges::find_if(group.ranks, [&](int rank) {
    return row != rows.end() && hosts[rank].name == row->second.host;
  });
  return found == group.ranks.end() ? std::nullopt : std::optional(*found);
}

/// Returns the layers that are left out, as others of their class stand for them.
std::set<int> share_out(DeviceGroup& group, const ProfileRequest& profile, const Supplier& supplier,
                        const std::vector<HostRecord>& hosts, std::map<int, rpc::Measure>& requests,
                        Console& console) {
  // What a layer with no weights is taken to cost, in bytes of them.
  constexpr double least_cost = 100'000;
  if (!profile.force) outdate_rows_of_moved_hosts(group, hosts, console);
  const Results* earlier = group.store.saved();
  const LayerFolder& model = supplier.model();
  const Results* kept = profile.force ? nullptr : earlier;
  const std::vector<Job> all =
      plan_jobs(profile.modes, {1, model.size()}, group.description.measured_workloads(), kept);
  std::vector<Job> jobs = all;
  std::set<int> skipped = thin_out(jobs, supplier.classes(), model, kept);
  if (jobs.empty()) {
    console.note(group.store.name() + " is already complete; --force measures again");
    group.store.save_description();
    return skipped;
  }
  console.note(fmt::format("measuring {} of {} on {}", counted(std::ssize(jobs), "layer"),
                           group.type, counted(std::ssize(group.ranks), "host")));
  const StoppingRule rule =
      rule_within_limits(all, profile.rule, profile.force, group.description, group.store);
  check_jobs(all, profile.force, group.description, earlier, console);
  if (profile.force) outdate_rows_of(all, group.store);
  std::vector<double> costs;
  costs.reserve(jobs.size());
  for (const Job& job : jobs) {
    costs.push_back(least_cost + static_cast<double>(model.layer(job.range.first).weights_bytes));
  }
  const std::vector<std::size_t> takers = deal(costs, group.ranks.size());
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    rpc::Measure& request =
        requests[begun_by(jobs[i], group, hosts).value_or(group.ranks[takers[i]])];
    request.rule = rule;
    request.tasks.push_back({jobs[i].range.first, jobs[i].samples, jobs[i].others});
  }
  return skipped;
}

}  // namespace

bool gather_rows(std::vector<DeviceGroup>& groups, const std::vector<HostRecord>& hosts,
                 const ProfileRequest& profile, Supplier& supplier, Leader& leader,
                 Console& console) {
  std::map<int, rpc::Measure> requests;
  std::map<int, ResultsStore*> stores;  // by rank
  std::map<DeviceGroup*, std::set<int>> skipped;
  for (DeviceGroup& group : groups) {
    skipped[&group] = share_out(group, profile, supplier, hosts, requests, console);
    for (const int rank : group.ranks) stores[rank] = &group.store;
  }
  supplier.supply(requests);
  RowCollector collector(console);
  const Listener listener{[&](int rank, RowUpdates updates) {
                            collector.receive(hosts[rank].name, *stores.at(rank),
                                              std::move(updates));
                          },
                          [&](bool is_quiet) { collector.save_if_due(is_quiet); }};
  collector.saving([&] { leader.ask(std::move(requests), Leader::Order::for_timing, listener); });
  for (const auto& [group, layers] : skipped)
    copy_rows(layers, supplier.classes(), supplier.model(), group->store);
  return !collector.has_failures();
}

}  // namespace shardprof::fleet
