#include "orchestrator/plan/choose_plan.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/choose_step.hpp"
#include "orchestrator/plan/choose_tokens.hpp"
#include "orchestrator/plan/consumers.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/timing_search.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

void note_ties(const Plan& plan, Console& console) {
  if (plan.ties.empty()) return;
  const Stages& other = plan.ties.front();
  const std::string more =
      plan.ties.size() > 1 ? ", nor from " + counted(std::ssize(plan.ties) - 1, "other") : "";
  const char* reason = !plan.is_preferred                  ? ""
                       : other.size() > plan.stages.size() ? "; it takes fewer hosts"
                                                           : "; it leaves more memory free";
  console.note(
      fmt::format("the profile cannot tell this plan's speed from that of the partition {}{}{}",
                  partition_text(other), more, reason));
}

// Forward passes

/// The one with the least bottleneck.
Plan plan_within(const Problem& problem, std::optional<double> latency_s) {
  Plan plan = find_plan(problem);
  if (plan.stages.empty() ||
      cost_of(problem, plan.stages).latency_s <= latency_s.value_or(unlimited))
    return plan;
  return find_quickest_plan(problem, bottleneck_of(problem),
                            TimeLimit{latency_of(problem), *latency_s});
}

Plan plan_forward(const PlanRequest& request, const Problem& problem, Console& console) {
  const std::optional<double> latency_s = request.limits.latency_s;
  const auto search = [&](const Problem& one) { return plan_within(one, latency_s); };
  const auto is_within = [&](const Stages& stages) {
    return cost_of(problem, stages).latency_s <= latency_s.value_or(unlimited);
  };
  Choice choice{problem, {bottleneck_of(problem)}, is_within, search};
  Plan plan = settle_ties(choice, search(problem));
  if (!request.fills_stages || std::ssize(plan.stages) == problem.usable_hosts()) return plan;
  Problem without_cost = problem;
  for (HostType& type : without_cost.types) type.capacity.set_hand_over({});
  Plan wider = search(without_cost);
  if (wider.stages.size() <= plan.stages.size()) return plan;
  console.note(describe_more_stages(wider.stages, plan.stages));
  return wider;
}

std::string explain_no_fit(const Scenario& scenario, const Plan& plan) {
  return describe_no_plan(plan) + explain_obstacle(scenario.problem, scenario.names) +
         describe_fewest_hosts(scenario.problem,
                               [](const Problem& wider) { return fits_with(wider, 0); }) +
         describe_reserves(scenario.problem);
}

/// For a problem that has no plan within a limit.
std::string explain_forward(const Scenario& scenario, const Plan& plan) {
  const Problem& problem = scenario.problem;
  if (!fits_with(problem, 0)) return explain_no_fit(scenario, plan);
  const Stages quickest = find_quickest_plan(problem, latency_of(problem)).stages;
  if (quickest.empty()) return "no plan fits: " + explain_obstacle(problem, scenario.names);
  return "no plan is within --max-latency; the least latency is " +
         format_seconds(cost_of(problem, quickest).latency_s);
}

/// One for each batch size among the results, the smallest first.
std::vector<PlanRequest> requests_by_batch(const PlanRequest& request) {
  std::map<int, std::vector<std::string>> files;  // a pipe cannot be read twice, so it has no size
  for (const std::string& file : request.results)
    files[fs::is_regular_file(file) ? read_results(file).batch_size : 0].push_back(file);
  if (files.size() < 2) return {request};
  std::vector<PlanRequest> requests;
  for (const auto& [batch, own] : files) {
    if (own.size() != files.begin()->second.size()) {
      throw UsageError(fmt::format(
          "there are {} at batch {}, but {} at batch {}; give every host's at each size",
          counted(std::ssize(own), "results file"), batch, files.begin()->second.size(),
          files.begin()->first));
    }
    requests.emplace_back(request).results = own;
  }
  return requests;
}

/// Remembers the first scenario's model.
class SameModel {
 public:
  void check(const Scenario& scenario) {
    const Results& profile = scenario.profiles.at(0);
    if (!first_) first_ = profile;
    std::vector<Conflict> conflicts = find_model_conflicts(*first_, profile);
    if (!are_known_alike(*first_, profile))
      conflicts.push_back({"model name", first_->model_name, profile.model_name});
    if (conflicts.empty()) return;
    throw Error("the results at the several batch sizes are not of the same model and layers (" +
                describe_conflicts(conflicts, "the first", scenario.profile_files.at(0)) + ")");
  }

 private:
  std::optional<Results> first_;
};

Planned choose_batch(const std::vector<PlanRequest>& requests, Console& console) {
  const auto rate = [](const Planned& one) {
    return one.scenario.batch_size / cost_of(one.scenario.problem, one.plan.stages).bottleneck_s();
  };
  std::optional<Planned> best;
  std::vector<std::string> obstacles;
  SameModel model;
  for (const PlanRequest& request : requests) {
    Planned own{read_scenario(request, console)};
    const Scenario& scenario = own.scenario;
    model.check(scenario);
    own.plan = plan_forward(request, scenario.problem, console);
    const std::string batch = fmt::format("at batch {}, ", scenario.batch_size);
    if (own.plan.stages.empty()) {
      obstacles.push_back(batch + explain_forward(scenario, own.plan));
    } else if (!best || rate(own) > rate(*best)) {
      best = std::move(own);
    }
  }
  if (!best) throw Error(obstacles.front());
  for (const std::string& obstacle : obstacles) console.note(obstacle);
  note_ties(best->plan, console);
  return std::move(*best);
}

/// Megatron and torchtitan have one setting for all stages, so either all recompute or none does.
Plan plan_training(const PlanRequest& request, Scenario& scenario, Console& console) {
  if (!lays_out_blocks(scenario.consumer) ||
      scenario.problem.step->recompute != Recompute::where_needed)
    return plan_step(request, scenario, console);
  std::optional<std::pair<double, Recompute>> best;
  const auto with = [&](Recompute recompute) {
    Scenario own = scenario;
    own.problem.step->recompute = own.as_profiled.step->recompute = recompute;
    return own;
  };
  const bool was_quiet = console.is_quiet();
  console.set_quiet(true);
  for (const Recompute recompute : {Recompute::never, Recompute::always}) {
    Scenario own = with(recompute);
    try {
      const Stages stages = plan_step(request, own, console).stages;
      const double sample_s = objective_s(own, stages) / static_cast<double>(samples_in_step(own));
      if (!best || sample_s < best->first) best = {sample_s, recompute};
    } catch (const Error&) {
      continue;  // If neither fits, the last search below says why.
    }
  }
  console.set_quiet(was_quiet);
  scenario = with(best ? best->second : Recompute::always);
  return plan_step(request, scenario, console);
}

void note_idle_hosts(const Scenario& scenario, const Plan& plan, Console& console) {
  const int hosts = scenario.problem.usable_hosts();
  if (std::ssize(plan.stages) >= hosts || plan.bound_s || plan.is_preferred) return;
  const bool takes_turns = scenario.generation && (scenario.objective == Objective::latency ||
                                                   scenario.generation->users == 1);
  console.note(fmt::format("the plan uses {} of {}, as more would be no faster{}",
                           plan.stages.size(), counted(hosts, "host"),
                           takes_turns ? ": one user's token passes the stages in turn" : ""));
}

}  // namespace

void note_unmeasured_sharing(const Problem& problem, const Stages& stages, Console& console) {
  const double at_once = std::min(static_cast<double>(stages.size()), problem.most_at_once);
  for (const Stage& stage : stages) {
    int measured = 1;
    for (const Factor& one :
         problem.types[stage.type].capacity.layers.at(stage.layers.first - 1).factors)
      measured = std::max(measured, one.stages);
    if (at_once <= measured) continue;
    console.note(fmt::format(
        "stages on one machine slow each other down, but the profile has tried {}, so this may be "
        "too hopeful; profile with --trial and with --threads that leave cores for {}",
        measured > 1 ? fmt::format("only {} at once", measured) : "none at once",
        counted(std::ssize(stages), "stage")));
    return;
  }
}

Intervals intervals_of(const Scenario& scenario, const Stages& stages) {
  if (!scenario.generation) return intervals_of(scenario.problem, stages);
  return intervals_of(Serving(scenario.problem, *scenario.generation, scenario.groups), stages);
}

Plan plan_or_explain(const PlanRequest& request, Scenario& scenario, Console& console) {
  const Plan plan = scenario.problem.step ? plan_training(request, scenario, console)
                    : scenario.generation ? plan_generation(request, scenario, console)
                                          : plan_forward(request, scenario.problem, console);
  if (plan.stages.empty()) {
    throw Error(request.limits.latency_s ? explain_forward(scenario, plan)
                                         : explain_no_fit(scenario, plan));
  }
  if (!request.limits.latency_s && !scenario.problem.step) note_idle_hosts(scenario, plan, console);
  note_ties(plan, console);
  return plan;
}

PlanRequest with_best_microbatch(const PlanRequest& request, Console& console) {
  if (!request.training.global_batch) return request;
  const std::vector<PlanRequest> requests = requests_by_batch(request);
  if (requests.size() == 1) return request;
  std::optional<std::pair<double, const PlanRequest*>> best;
  std::vector<std::string> findings;
  std::exception_ptr first_obstacle;
  SameModel model;
  for (const PlanRequest& own : requests) {
    PlanRequest open = own;
    open.training.global_batch.reset();
    open.training.replicas.reset();
    console.set_quiet(true);
    Scenario scenario = read_scenario(open, console);
    model.check(scenario);
    const std::string batch = fmt::format("at batch {}, ", scenario.batch_size);
    try {
      check_training(own, scenario);
      choose_first_step(own, scenario);
      const double step_s = objective_s(scenario, plan_training(own, scenario, console).stages);
      findings.push_back(batch + "a step takes " + format_seconds(step_s));
      if (!best || step_s < best->first) best = {step_s, &own};
    } catch (const Error& error) {
      findings.push_back(batch + error.what());
      if (!first_obstacle) first_obstacle = std::current_exception();
    }
    console.set_quiet(false);
  }
  if (!best) std::rethrow_exception(first_obstacle);
  for (const std::string& finding : findings) console.note(finding);
  return *best->second;
}

Planned choose_plan(const PlanRequest& asked, Console& console) {
  const PlanRequest request = with_best_microbatch(asked, console);
  if (request.limits.latency_s) {
    const std::vector<PlanRequest> requests = requests_by_batch(request);
    if (requests.size() > 1) return choose_batch(requests, console);
  }
  Planned planned{read_scenario(request, console)};
  planned.plan = plan_or_explain(request, planned.scenario, console);
  return planned;
}

void adopt_stages(Scenario& scenario, const Stages& stages, Console& console) {
  if (const auto& step = scenario.problem.step)
    check_microbatches(*step, static_cast<int>(stages.size()));
  if (scenario.generation) adopt_generation_stages(scenario, stages, console);
}

TokenCost token_cost(const Scenario& scenario, const Stages& stages) {
  return token_cost(scenario.problem, scenario.generation.value(), scenario.groups, stages);
}

EvenComparison compare_with_even_split(const Scenario& scenario, const Stages& plan) {
  const Problem& problem = scenario.problem;
  if (problem.step) {
    // A pipeline that is replicated, or short of microbatches, has no use for more hosts.
    Problem own = problem;
    if (problem.step->replicas > 1) own.most_stages = static_cast<int>(plan.size());
    if (problem.step->schedule == Schedule::one_f_one_b)
      own.most_stages = std::min(own.most_stages, problem.step->microbatches);
    EvenSplit even = compare_with_even_split(own, plan);
    const double plan_s = objective_s(scenario, plan);
    if (plan_s > 0) even.gain = *even.cost.step_s / plan_s - 1;
    return {even, *even.cost.step_s};
  }
  if (!scenario.generation) {
    const EvenSplit even = compare_with_even_split(problem, plan);
    return {even, even.cost.bottleneck_s(),
            even.cost.latency_s <= scenario.limits.latency_s.value_or(unlimited)};
  }
  // As each server divides the blocks when it is told nothing.
  std::optional<std::size_t> spared;
  if (counts_blocks(scenario.consumer)) spared = scenario.consumer == "vllm" ? 1 : 0;
  EvenSplit even{split_evenly(problem, plan, spared)};
  const int groups = best_groups(problem, *scenario.generation, even.stages);
  const Serving serving(problem, *scenario.generation, groups);
  even.cost = cost_of(serving.step(), even.stages);
  const double even_s = serving.time_per_token().seconds(even.stages);
  const double plan_s = token_cost(scenario, plan).tpot_s;
  if (plan_s > 0) even.gain = even_s / plan_s - 1;
  const bool is_within = is_within_limits(scenario, groups, even.stages);
  double time_s = 0;
  double noise_s = 0;
  for (const Stage& stage : plan) {
    for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer) {
      const LayerCost& cost = problem.types[stage.type].capacity.layers[layer - 1];
      if (!cost.noise_s) return {even, even_s, is_within};
      time_s += cost.time_s;
      noise_s += *cost.noise_s;
    }
  }
  if (time_s > 0) even.noise = noise_s / time_s;
  return {even, even_s, is_within};
}

double objective_s(const Scenario& scenario, const Stages& stages) {
  if (scenario.problem.step) return cost_of(scenario.problem, stages).step_s.value();
  if (!scenario.generation) return cost_of(scenario.problem, stages).bottleneck_s();
  return scenario.objective == Objective::latency
             ? cost_of(one_token(scenario, *scenario.generation), stages).latency_s
             : token_cost(scenario, stages).tpot_s;
}

std::string describe_gap(const Scenario& scenario, const Plan& plan) {
  const double seconds = objective_s(scenario, plan.stages);
  const char* figure = scenario.problem.step ? "step"
                       : scenario.generation ? "time per token"
                                             : "bottleneck";
  const char* start = "the problem is too large to search exactly, so this is the best plan found";
  if (seconds - *plan.bound_s <= 1e-9 * seconds) {
    return fmt::format("{}; none has a smaller {}, but one may need fewer hosts or less latency",
                       start, figure);
  }
  return fmt::format("{}; its {} is proven to be at most {:.2f}% above the best (lower bound: {})",
                     start, figure, std::ceil(1e4 * (seconds / *plan.bound_s - 1)) / 100,
                     format_seconds(*plan.bound_s));
}

}  // namespace shardprof
