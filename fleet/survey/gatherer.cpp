#include "fleet/survey/gatherer.hpp"

#include <fmt/format.h>

#include "fleet/survey/types.hpp"
#include "orchestrator/commands/profile_checks.hpp"
#include "orchestrator/io/numbers.hpp"

namespace shardprof::fleet {
namespace {

class Gatherer {
 public:
  Gatherer(std::vector<DeviceGroup>& groups, const Hosts& hosts, Console& console)
      : hosts_(hosts), console_(console) {
    for (DeviceGroup& group : groups) {
      for (const int rank : group.ranks) stores_[rank] = &group.store;
    }
  }

  void gather(std::map<int, letter::Measure> requests, Leader& leader) {
    // Passes on this machine may leave no pause for longer than this.
    constexpr SavePacer::Seconds overdue{5};
    const Listener listener{
        [&](int rank, News news) { hear(rank, std::move(news)); },
        [&](bool is_quiet) { pacer_.save_if_due(is_quiet ? SavePacer::Seconds(0) : -overdue); }};
    pacer_.saving(
        [&] { leader.ask(std::move(requests), Leader::Order::one_per_machine, listener); });
  }

 private:
  void hear(int rank, News news) {
    const std::string& host = hosts_[rank].name;
    for (auto& [range, as_layer, row] : news.rows) {
      row.host = host;
      if (!row.complete || !finished_.emplace(rank, range).second) continue;
      announcements_.push_back(fmt::format("{} on {}: {}, {}", to_string(range), host,
                                           format_seconds(row.time_s),
                                           format_bytes(row.memory_mb * 1e6)));
    }
    for (News::Failed& failure : news.failures) failure.cause += " (on " + host + ")";
    stores_.at(rank)->put(std::move(news));
    changed_.insert(stores_.at(rank));
    pacer_.note_change();
  }

  void save() {
    for (ResultsStore* store : changed_) store->save();
    changed_.clear();
    for (const std::string& line : std::exchange(announcements_, {})) console_.note(line);
  }

  const Hosts& hosts_;
  Console& console_;
  std::map<int, ResultsStore*> stores_;  // by rank
  std::set<ResultsStore*> changed_;
  std::set<std::pair<int, LayerRange>> finished_;
  std::vector<std::string> announcements_;
  SavePacer pacer_{[this] { save(); }, SavePacer::Seconds(0)};
};

void share_out(DeviceGroup& group, const ProfileCommand& command, const LayerFolder& model,
               std::map<int, letter::Measure>& requests, Console& console) {
  // What a layer with no weights is taken to cost, in bytes of them.
  constexpr double least_cost = 100'000;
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
    letter::Measure& request = requests[group.ranks[takers[i]]];
    request.rule = rule;
    request.tasks.push_back({jobs[i].range.first, jobs[i].samples});
  }
}

}  // namespace

void gather_rows(std::vector<DeviceGroup>& groups, const ProfileCommand& command,
                 const LayerFolder& model, Leader& leader, Console& console) {
  std::map<int, letter::Measure> requests;
  for (DeviceGroup& group : groups) share_out(group, command, model, requests, console);
  Gatherer(groups, leader.hosts(), console).gather(std::move(requests), leader);
}

}  // namespace shardprof::fleet
