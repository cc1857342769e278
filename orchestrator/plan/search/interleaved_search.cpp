#include "orchestrator/plan/search/interleaved_search.hpp"

#include "orchestrator/plan/search/stage_table.hpp"

namespace shardprof {
namespace {

/// Searches the plans on one number of hosts. A host's kind is that of its first stage.
class InterleavedSearch {
 public:
  InterleavedSearch(const Problem& problem, std::size_t hosts, double effort)
      : problem_(problem),
        kinds_({&problem}),
        hosts_(hosts),
        stages_(hosts * problem.stages_per_host()),
        effort_(effort) {}

  /// Returns a time that no such plan can beat: that of the least work, shared out equally.
  double bound_s() const {
    const Problem relaxed = least_slowed(problem_, 1, static_cast<int>(hosts_));
    const double least_s = least_total_s(
        relaxed, problem_, 1,
        [](const StageModel& quickest, const StageModel& /*real*/) { return quickest.layers_s(); });
    return least_s * problem_.step->microbatches / static_cast<double>(hosts_);
  }

  /// Returns whether it has tried every plan.
  bool run() {
    double plans = std::pow(kinds_.kinds(), hosts_);
    for (std::size_t cut = 1; cut < stages_; ++cut)
      plans *= static_cast<double>(kinds_.goal() - cut) / static_cast<double>(cut);
    if (plans * effort_of_one() <= effort_) {
      try_all({});
      return true;
    }
    const auto weigh_one = std::bind_front(&InterleavedSearch::weigh, this);
    for (const Placing& start :
         {balanced([&](std::size_t kind) { return -total_s(kind); }),
          balanced([&](std::size_t kind) { return capacity_of(kind).memory_bytes; })})
      improve(start, hosts_, HostCounts::of(kinds_), effort_, weigh_one);
    return false;
  }

  const Stages& best() const { return best_; }
  double best_s() const { return best_s_; }

 private:
  const Capacity& capacity_of(std::size_t kind) const {
    return problem_.types[kinds_.type_of(kind)].capacity;
  }
  double part_s(std::size_t kind, std::size_t from, std::size_t to) const {
    return StageModel(problem_, capacity_of(kind), {kinds_.cuts()[from] + 1, kinds_.cuts()[to]})
        .summed_s();
  }
  double total_s(std::size_t kind) const { return part_s(kind, 0, kinds_.goal()); }
  double effort_of_one() const {
    return 2 * (static_cast<double>(stages_) * problem_.step->microbatches + problem_.layers());
  }

  void try_all(Placing placing) {
    const std::size_t next = placing.size();
    if (next == stages_) {
      weigh(placing);
      return;
    }
    const std::size_t last_end = kinds_.goal() - (stages_ - next - 1);
    const std::size_t first_end = next + 1 == stages_ ? last_end
                                  : next > 0          ? placing.back().end + 1
                                                      : 1;
    for (std::size_t kind = 0; kind < (next < hosts_ ? kinds_.kinds() : 1); ++kind) {
      if (next < hosts_ &&
          std::cmp_equal(std::ranges::count(placing, kind, &Placed::kind), kinds_.hosts(kind)))
        continue;
      for (placing.push_back({kind, first_end}); placing.back().end <= last_end;
           ++placing.back().end)
        try_all(placing);
      placing.pop_back();
    }
  }

  /// Takes the hosts of the greatest merit, and gives their stages about equal times.
  Placing balanced(const std::function<double(std::size_t kind)>& merit) const {
    std::vector<std::size_t> hosts;
    for (std::size_t kind = 0; kind < kinds_.kinds(); ++kind)
      hosts.insert(hosts.end(), kinds_.hosts(kind), kind);
    std::ranges::stable_sort(hosts, std::greater(), merit);
    const auto speed = [&](std::size_t stage) {
      return 1 / std::max(total_s(hosts[stage % hosts_]), step_rounding);
    };
    double speed_left = 0;
    for (std::size_t stage = 0; stage < stages_; ++stage) speed_left += speed(stage);
    Placing placing;
    for (std::size_t stage = 0, from = 0; stage < stages_; ++stage) {
      const std::size_t kind = hosts[stage % hosts_];
      const double share_s = part_s(kind, from, kinds_.goal()) * speed(stage) / speed_left;
      std::size_t to = stage + 1 == stages_ ? kinds_.goal() : from + 1;
      while (to + stages_ - stage <= kinds_.goal() &&
             part_s(kind, from, to) + part_s(kind, from, to + 1) < 2 * share_s)
        ++to;
      placing.push_back({kind, from = to});
      speed_left -= speed(stage);
    }
    return placing;
  }

  /// Simulates it, and keeps it if it is the best so far. One that does not fit weighs more than
  /// any that does, and the more the further it is from fitting.
  double weigh(const Placing& placing) {
    Route route;
    for (const auto& [kind, end] : placing) {
      route.push_back({kind, route.empty() ? 0 : route.back().to, end});
      if (route.back().to <= route.back().from) return unlimited;
    }
    Stages stages = kinds_.stages_of(Route(route.begin(), route.begin() + std::ptrdiff_t(hosts_)));
    for (std::size_t i = hosts_; i < stages_; ++i) {
      stages.push_back(stages[i - hosts_]);
      stages[i].layers = {kinds_.cuts()[route[i].from] + 1, kinds_.cuts()[route[i].to]};
    }
    effort_ -= effort_of_one();
    const PipelineCost cost = cost_of(problem_, stages);
    double lacking_bytes = 1;
    for (const StageCost& stage : cost.stages) lacking_bytes -= std::min(stage.headroom_bytes, 0.0);
    if (!cost.fits) return limits::plan_seconds * lacking_bytes;
    if (*cost.step_s < best_s_) std::tie(best_, best_s_) = std::tie(stages, *cost.step_s);
    return *cost.step_s;
  }

  const Problem& problem_;
  HostKinds kinds_;
  std::size_t hosts_;
  std::size_t stages_;
  double effort_;
  Stages best_;
  double best_s_ = unlimited;
};

}  // namespace

// Each number of hosts has a search of its own, which does not depend on how many more there are.
Plan find_interleaved_step(const Problem& problem, const StepSearch& options) {
  constexpr double share_of_effort = 0.25;
  const int parts = static_cast<int>(problem.cuts().size()) - 1;
  Plan best;
  double best_s = unlimited;
  double bound_s = unlimited;
  for (int hosts = std::min(problem.usable_hosts(), parts / problem.stages_per_host());
       hosts >= std::max(options.least_hosts, 2); --hosts) {
    if (problem.step->microbatches % hosts != 0) continue;
    InterleavedSearch search(problem, hosts, share_of_effort * options.effort);
    const double least_s = search.bound_s();
    if (least_s > best_s) continue;
    if (!search.run()) bound_s = std::min(bound_s, least_s);
    if (search.best().empty() || search.best_s() > best_s * (1 + step_rounding)) continue;
    std::tie(best.stages, best_s) = std::pair(search.best(), search.best_s());
  }
  if (bound_s < best_s) best.bound_s = bound_s;
  return best;
}

}  // namespace shardprof
