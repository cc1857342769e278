#include "orchestrator/pipeline/refine.hpp"

#include <fmt/format.h>

#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/pipeline/profiled_model.hpp"
#include "orchestrator/plan/search/ties.hpp"
#include "orchestrator/plan/workloads/choose.hpp"
#include "orchestrator/profile/checks.hpp"
#include "orchestrator/profile/host.hpp"
#include "orchestrator/results/conflicts.hpp"

namespace shardprof {
namespace {

/// Measures ranges into one results file, as its layers were measured.
class Refiner {
 public:
  Refiner(std::string file, const Results& profile, Console& console)
      : file_(std::move(file)), profile_(profile), console_(console) {
    if (!can_find_model(profile)) {
      obstacle_ = "its model is not on this machine, or not where it says";
      return;
    }
    try {
      host_.emplace(HostRequest{.device = profile.settings.device.value_or("cpu"),
                                .setup = {profile.settings.threads.value_or(0),
                                          profile.settings.libraries.value_or({})}},
                    console);
    } catch (const Error& error) {
      obstacle_ = error.what();
      return;
    }
    if (const std::string difference = difference_from_here(); !difference.empty())
      obstacle_ = "it is of another machine, or of other settings (" + difference + ")";
  }

  /// Why it cannot; empty if it can.
  const std::string& obstacle() const { return obstacle_; }

  /// Whether it is a range that this could measure, but has not been asked for.
  bool lacks(const LayerRange& range) const {
    const auto row = profile_.range_rows.find(range);
    const bool is_profiled =
        row != profile_.range_rows.end() && row->second.is_finished() && !row->second.refined;
    return obstacle_.empty() && range.size() > 1 && !is_profiled && !ranges_.contains(range);
  }

  void ask_for(const LayerRange& range) {
    if (!lacks(range)) return;
    ranges_.insert(range);
    has_new_ = true;
  }

  /// Earlier ranges are measured again, so that all are of the same rounds.
  void measure() {
    if (!std::exchange(has_new_, false)) return;
    console_.note(
        fmt::format("measuring {} into {}", counted(std::ssize(ranges_), "stage"), file_));
    const ProfileSetup setup =
        find_profiled_model({.flag = ""}, profile_, host_->spawner(), console_);
    ResultsStore store(file_);
    store.begin(setup.description);
    std::vector<Job> jobs = plan_jobs({.more_ranges = {ranges_.begin(), ranges_.end()}},
                                      setup.layers, profile_.workloads(), nullptr);
    StoppingRule rule;
    if (const auto count = parse_integer(profile_.settings.iterations.text()))
      rule.iterations = static_cast<int>(*count);
    const SweepSettings settings{rule_within_limits(jobs, rule, true, setup.description, store),
                                 host_->platform().budget};
    fetch_weights_for(jobs, setup, settings, console_);
    std::map<LayerRange, Row> rows;
    const auto save = [&](RowUpdates updates) {
      for (RowUpdates::Measured& one : updates.rows) rows[one.range] = std::move(one.row);
    };
    SweepLog log(false);
    const ProfileHost::Outcome outcome =
        host_->sweep(jobs, settings, setup, log, {.save = save}, Progress::Lines::few);
    console_.clear_status();
    for (const std::string& warning : outcome.disturbances) console_.warning(warning);
    if (outcome.failures > 0) throw Error("a stage could not be measured; plan without --refine");
    RowUpdates finished;
    for (auto& [range, row] : rows) {
      row.refined = true;
      finished.rows.push_back({range, false, std::move(row)});
    }
    store.drop_refined_ranges();
    store.save(std::move(finished));
  }

 private:
  std::string difference_from_here() const {
    const Results own = host_->describe({}, {});
    Results here = profile_;
    here.system = own.system;
    here.settings.cpus = own.settings.cpus;
    here.settings.cpu_quota = own.settings.cpu_quota;
    here.settings.environment = own.settings.environment;
    std::vector<Conflict> differences = find_conflicts(profile_, here);
    if (differences.empty()) differences = find_differences(profile_, here);
    std::set<std::string> hosts;
    for (const auto& [range, row] : profile_.layer_rows) {
      if (!row.host.empty()) hosts.insert(row.host);
    }
    if (!hosts.empty() && !hosts.contains(hostname()))
      differences.push_back({"host", join(hosts, ", "), hostname()});
    return describe_conflicts(differences, "it", "this one");
  }

  std::string file_;
  Results profile_;
  Console& console_;
  std::optional<ProfileHost> host_;
  std::string obstacle_;
  std::set<LayerRange> ranges_;
  bool has_new_ = false;
};

/// The plan, and then the quickest of its neighbours.
std::vector<Stages> best_few(const Pipeline& planned) {
  constexpr std::size_t most_others = 2;
  std::vector<Stages> best = neighbours_of(planned.scenario.problem, planned.plan.stages);
  std::ranges::stable_sort(best, {}, [&](const Stages& one) { return planned.objective_s(one); });
  best.resize(std::min(best.size(), most_others));
  best.insert(best.begin(), planned.plan.stages);
  return best;
}

std::unique_ptr<Pipeline> plan_quietly(const PlanRequest& request, Console& console) {
  console.set_quiet(true);
  std::unique_ptr<Pipeline> planned = choose_plan(request, console);
  console.set_quiet(false);
  return planned;
}

void refine(const PlanRequest& request, Console& console) {
  constexpr int most_rounds = 5;
  std::map<std::string, Refiner> refiners;
  for (int round = 0;; ++round) {
    const std::unique_ptr<Pipeline> planned = plan_quietly(request, console);
    const Scenario& scenario = planned->scenario;
    planned->require(Capability::refine);
    const auto refiner_of = [&](const Stage& stage) -> Refiner& {
      const std::string& file = scenario.profile_files[stage.type];
      return refiners.try_emplace(file, file, scenario.profiles[stage.type], console).first->second;
    };
    const Stages& plan = planned->plan.stages;
    const auto obstacle_for = [&](const Stage& stage) {
      const std::string& obstacle = refiner_of(stage).obstacle();
      return obstacle.empty()
                 ? ""
                 : "cannot refine " + scenario.profile_files[stage.type] + ": " + obstacle;
    };
    if (std::ranges::count(plan, "", obstacle_for) == 0) throw Error(obstacle_for(plan.front()));
    for (const Stage& stage : plan) {
      if (!obstacle_for(stage).empty()) console.warning(obstacle_for(stage));
    }
    if (std::ranges::none_of(plan,
                             [&](const Stage& one) { return refiner_of(one).lacks(one.layers); }))
      return;
    if (round == most_rounds) {
      console.warning(
          fmt::format("the plan still changes after {} rounds of measuring, so several "
                      "are about as fast",
                      most_rounds));
      return;
    }
    for (const Stages& partition : best_few(*planned)) {
      for (const Stage& stage : partition) refiner_of(stage).ask_for(stage.layers);
    }
    for (auto& [file, refiner] : refiners) refiner.measure();
  }
}

}  // namespace

void refine_plan(const PlanRequest& request, Console& console) {
  catch_signals();
  try {
    refine(request, console);
  } catch (const Interrupted&) {
    throw Interrupted("interrupted; no row is lost. Run the same command again");
  }
}

}  // namespace shardprof
