#include "fleet/survey/gatherer.hpp"

#include <fmt/format.h>

#include "fleet/survey/row_keeper.hpp"
#include "fleet/survey/types.hpp"
#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::fleet {
namespace {

/// A host that has moved to another type, as a slow one is told to, no longer speaks for this one.
void outdate_strangers(DeviceGroup& group, const std::vector<HostRecord>& hosts, Console& console) {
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

void share_out(DeviceGroup& group, const ProfileCommand& command, const LayerFolder& model,
               const std::vector<HostRecord>& hosts, std::map<int, letter::Measure>& requests,
               Console& console) {
  // What a layer with no weights is taken to cost, in bytes of them.
  constexpr double least_cost = 100'000;
  if (!command.force) outdate_strangers(group, hosts, console);
  const Results* earlier = group.store.saved();
  const std::vector<Job> jobs =
      plan_jobs(command.modes, {1, model.size()}, command.force ? nullptr : earlier);
  if (jobs.empty()) {
    console.note(group.store.name() + " is already complete; --force measures again");
    group.store.save_description();
    return;
  }
  console.note(fmt::format("measuring {} of {} on {}", counted(std::ssize(jobs), "layer"),
                           group.type, counted(std::ssize(group.ranks), "host")));
  const StoppingRule rule = rule_within_limits(jobs, command, group.description, group.store);
  check_jobs(jobs, command, group.description, earlier, console);
  if (command.force) outdate_rows_of(jobs, group.store);
  std::vector<double> costs;
  costs.reserve(jobs.size());
  for (const Job& job : jobs) {
    costs.push_back(least_cost + static_cast<double>(model.layer(job.range.first).weights_bytes));
  }
  const std::vector<std::size_t> takers = deal(costs, group.ranks.size());
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    letter::Measure& request =
        requests[begun_by(jobs[i], group, hosts).value_or(group.ranks[takers[i]])];
    request.rule = rule;
    request.tasks.push_back({jobs[i].range.first, jobs[i].samples});
  }
}

}  // namespace

bool gather_rows(std::vector<DeviceGroup>& groups, const std::vector<HostRecord>& hosts,
                 const ProfileCommand& command, const LayerFolder& model, Leader& leader,
                 Console& console) {
  std::map<int, letter::Measure> requests;
  std::map<int, ResultsStore*> stores;  // by rank
  for (DeviceGroup& group : groups) {
    share_out(group, command, model, hosts, requests, console);
    for (const int rank : group.ranks) stores[rank] = &group.store;
  }
  RowKeeper keeper(console);
  const Listener listener{[&](int rank, News news) {
                            keeper.hear(hosts[rank].name, *stores.at(rank), std::move(news));
                          },
                          [&](bool is_quiet) { keeper.save_if_due(is_quiet); }};
  keeper.saving([&] { leader.ask(std::move(requests), Leader::Order::one_per_machine, listener); });
  return !keeper.has_failures();
}

}  // namespace shardprof::fleet
