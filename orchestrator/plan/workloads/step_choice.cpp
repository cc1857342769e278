#include "orchestrator/plan/workloads/step_choice.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/search/interleaved_search.hpp"

namespace shardprof {
namespace {

int most_useful_hosts(const Problem& problem) {
  return std::min(problem.usable_hosts(),
                  static_cast<int>(problem.hosts_for(problem.cuts().size() - 1)));
}

Plan find_step(const Problem& problem, const StepSearch& options) {
  const bool is_interleaved = problem.step->schedule == Schedule::interleaved;
  return (is_interleaved ? find_interleaved_step : find_shortest_step)(problem, options);
}

int hosts_in(const StepPlan& one) { return one.step.shape(one.plan.stages.size()).hosts; }

int usual_microbatches(const Problem& problem) {
  // With so many for each host, the bubble is under a fifth of the step.
  constexpr int per_host = 4;
  return std::min(per_host * most_useful_hosts(problem), limits::microbatches);
}

/// With the hosts of one replica.
Problem replicated(Problem problem, const Step& step) {
  for (HostType& type : problem.types) type.hosts.resize(type.hosts.size() / step.replicas);
  problem.most_stages /= step.replicas;
  problem.step = step;
  return problem;
}

/// Empty if the global batch cannot be divided so.
std::optional<Step> with_replicas(const TrainingRequest& request, Step step, int batch_size,
                                  int replicas) {
  step.replicas = replicas;
  if (!request.global_batch) return step;
  const std::int64_t at_once = std::int64_t{batch_size} * replicas;
  const std::int64_t count = *request.global_batch / at_once;
  if (*request.global_batch % at_once != 0 || count > limits::microbatches ||
      request.microbatches.value_or(count) != count) {
    return std::nullopt;
  }
  step.microbatches = static_cast<int>(count);
  return step;
}

/// The steps that the request allows and that there are hosts for, by their replicas.
std::vector<Step> steps_for(const PlanRequest& request, const Scenario& scenario,
                            const Step& step) {
  const TrainingRequest& asked = request.training;
  std::size_t most = 0;
  for (const HostType& type : scenario.problem.types) most = std::max(most, type.hosts.size());
  most = request.is_one_machine ? 1 : std::min<std::size_t>(most, scenario.problem.most_stages);
  std::vector<Step> steps;
  for (int replicas = 1; std::cmp_less_equal(replicas, most); ++replicas) {
    if (asked.replicas.value_or(replicas) != replicas) continue;
    if (const auto own = with_replicas(asked, step, scenario.batch_size, replicas))
      steps.push_back(*own);
  }
  return steps;
}

bool fits_training(Problem problem) {
  constexpr double little_effort = 1e5;
  problem.is_one_machine = false;  // Sharing it changes only times, and makes the search longer.
  return problem.usable_hosts() > 0 &&
         !find_step(problem, {.effort = little_effort}).stages.empty();
}

/// The least that every host needs added, to three digits. Infinite if none is enough.
double memory_lacking_in_training(const Problem& problem) {
  constexpr double plenty_bytes = 1e18;
  constexpr double precision = 1.005;
  const auto fits = [&](double more_bytes) {
    Problem larger = problem;
    for (HostType& type : larger.types) type.capacity.memory_bytes += more_bytes;
    return fits_training(larger);
  };
  if (!fits(plenty_bytes)) return unlimited;
  double low = 1;
  double high = plenty_bytes;
  while (high > precision * low) {
    const double middle = std::sqrt(low * high);
    (fits(middle) ? high : low) = middle;
  }
  return rounded_up(high);
}

std::string explain_no_step(const TrainingRequest& asked, const Scenario& scenario,
                            const Step& step) {
  const Problem problem = replicated(scenario.problem, step);
  const double lacking = memory_lacking_in_training(problem);
  if (lacking == unlimited) return "the hosts' links have no bandwidth";
  std::vector<std::string> ways{fmt::format("{} more memory on {}", format_bytes(lacking),
                                            problem.usable_hosts() > 1 ? "each host" : "the host")};
  const auto offer = [&](const std::string& way, const std::function<void(Step&)>& change) {
    Step other = step;
    change(other);
    if (fits_training(replicated(scenario.problem, other))) ways.push_back(way);
  };
  if (step.replicas > 1) offer("--replicas 1", [](Step& one) { one.replicas = 1; });
  if (step.schedule != Schedule::one_f_one_b) {
    offer("--schedule 1f1b", [](Step& one) {
      one.schedule = Schedule::one_f_one_b;
      one.stages_per_host = 1;
    });
  }
  if (step.recompute != Recompute::where_needed)
    offer("--recompute auto", [](Step& one) { one.recompute = Recompute::where_needed; });
  const int useful = most_useful_hosts(problem);
  if (step.schedule == Schedule::one_f_one_b && step.microbatches < useful) {
    offer(asked.global_batch
              ? fmt::format("--global-batch {}",
                            std::int64_t{useful} * scenario.batch_size * step.replicas)
              : fmt::format("--microbatches {}", useful),
          [&](Step& one) { one.microbatches = useful; });
    offer("--schedule gpipe", [](Step& one) { one.schedule = Schedule::gpipe; });
  }
  Problem stateless = problem;
  for (HostType& type : stateless.types) {
    for (LayerCost& layer : type.capacity.layers) layer.training.optimizer_bytes = 0;
  }
  if (fits_training(stateless)) ways.emplace_back("a profile with --optimizer sgd");
  const auto fits_wider = [&](Problem wider) {
    if (!asked.microbatches && !asked.global_batch)
      wider.step->microbatches = usual_microbatches(wider);
    return fits_training(wider);
  };
  return fmt::format(
      "the memory of {} is too little for training at batch {}{}. It would fit with {}{}",
      counted(problem.usable_hosts(), "host"), scenario.batch_size,
      step.recompute == Recompute::never ? "" : ", even with recomputation",
      join(ways, ", or with "),
      step.replicas == 1 ? describe_fewest_hosts(problem, fits_wider) : "");
}

StepPlan search_step(const Problem& all, const Step& step, const StepSearch& options) {
  const Problem problem = replicated(all, step);
  StepPlan found{step, find_step(problem, options)};
  if (!found.plan.stages.empty()) found.step_s = cost_of(problem, found.plan.stages).step_s.value();
  return found;
}

/// Of equally quick ones, that with the fewest replicas. Its bound holds for them all.
StepPlan best_of(const Problem& problem, const std::vector<Step>& steps) {
  constexpr double rounding = 1e-9;
  const double effort = StepSearch().effort / static_cast<double>(steps.size());
  std::optional<StepPlan> best;
  double bound_s = unlimited;  // for each microbatch
  for (const Step& step : steps) {
    StepPlan own = search_step(problem, step, {.effort = effort});
    bound_s =
        std::min(bound_s, own.plan.bound_s.value_or(unlimited) / step.microbatches / step.replicas);
    if (!best || own.microbatch_s() < best->microbatch_s() * (1 - rounding)) best = std::move(own);
  }
  StepPlan& chosen = best.value();
  if (bound_s < chosen.microbatch_s() || chosen.plan.bound_s) {
    chosen.plan.bound_s =
        std::min(bound_s, chosen.microbatch_s()) * chosen.step.microbatches * chosen.step.replicas;
  }
  return chosen;
}

/// With the hosts that a pipeline leaves over. Each replica makes the step's batch larger.
StepPlan with_spare_hosts(const Problem& problem, const std::vector<Step>& steps, StepPlan single) {
  const std::size_t most = problem.usable_hosts() / hosts_in(single);
  if (std::min(most, steps.size()) < 2) return single;
  StepPlan wider = search_step(problem, steps[std::min(most, steps.size()) - 1], {});
  return wider.microbatch_s() < single.microbatch_s() ? wider : single;
}

void note_spare_hosts(const PlanRequest& request, const Problem& problem, StepPlan& best) {
  const int hosts = hosts_in(best);
  if (hosts * best.step.replicas >= problem.usable_hosts() || best.plan.bound_s) return;
  const char* reason = "a longer pipeline would be no faster";
  if (best.step.schedule == Schedule::one_f_one_b && hosts == best.step.microbatches)
    reason = "1F1B needs a microbatch for each stage";
  if (best.step.schedule == Schedule::interleaved)
    reason = "a longer pipeline would be no faster, or would not divide the microbatches";
  const bool has_tried_all =
      request.training.global_batch || request.training.replicas || request.is_one_machine;
  best.notes.push_back(fmt::format(
      "the plan uses {} of {}, as {}{}", hosts * best.step.replicas,
      counted(problem.usable_hosts(), "host"), reason,
      has_tried_all ? "" : "; with --global-batch it also tries more replicas of a shorter one"));
}

}  // namespace

Step first_step(const PlanRequest& request, const Scenario& scenario) {
  const TrainingRequest& asked = request.training;
  Step step{.schedule = asked.schedule.value_or(Schedule::one_f_one_b),
            .recompute = asked.recompute.value_or(Recompute::where_needed),
            .stages_per_host = asked.settled_stages_per_host()};
  if (step.stages_per_host > 1 && step.schedule != Schedule::interleaved)
    throw UsageError("--stages-per-host needs --schedule interleaved");
  if (step.schedule == Schedule::interleaved) step.replicas = asked.replicas.value_or(1);
  const Problem single = replicated(scenario.problem, step);
  if (step.schedule == Schedule::interleaved && most_useful_hosts(single) < 2) {
    throw UsageError(fmt::format(
        "the interleaved schedule needs at least 2 hosts and {} stages, but there {} {}{}, and the "
        "model can be cut into {}",
        2 * step.stages_per_host, single.usable_hosts() == 1 ? "is" : "are",
        counted(single.usable_hosts(), "host"), step.replicas > 1 ? " for each replica" : "",
        single.cuts().size() - 1));
  }
  step.microbatches = asked.microbatches.value_or(usual_microbatches(single));
  const std::vector<Step> steps = steps_for(request, scenario, step);
  if (!steps.empty()) return steps.front();
  if (with_replicas(asked, step, scenario.batch_size, asked.replicas.value_or(1))) {
    throw UsageError(fmt::format(
        "{} replicas need as many hosts of one type, from --stages or a --cluster file{}",
        *asked.replicas, request.is_one_machine ? ", and not --one-machine" : ""));
  }
  throw UsageError(fmt::format(
      "a global batch of {} cannot be divided into {} of {}{}; it is the product of the batch "
      "size, "
      "the replicas, and at most {} microbatches",
      *asked.global_batch,
      asked.microbatches ? counted(*asked.microbatches, "microbatch") : "microbatches",
      counted(scenario.batch_size, "sample"),
      asked.replicas ? " in " + counted(*asked.replicas, "replica") : "", limits::microbatches));
}

void check_microbatches(const Step& step, int hosts) {
  if (step.schedule == Schedule::interleaved && (hosts < 2 || step.microbatches % hosts != 0)) {
    throw UsageError(fmt::format(
        "the interleaved schedule needs at least 2 hosts, and microbatches that are a multiple of "
        "the hosts, but this is {} for {}",
        counted(step.microbatches, "microbatch"), counted(hosts, "host")));
  }
  if (step.schedule != Schedule::one_f_one_b || step.microbatches >= hosts) return;
  throw UsageError(fmt::format(
      "1F1B needs at least as many microbatches as stages, but there {} {} for {}; give "
      "--microbatches {}, fewer stages, or --schedule gpipe",
      step.microbatches == 1 ? "is" : "are", step.microbatches, counted(hosts, "stage"), hosts));
}

StepPlan plan_step(const PlanRequest& request, const Scenario& scenario, const Step& first) {
  const TrainingRequest& asked = request.training;
  const Problem& problem = scenario.problem;
  const std::vector<Step> steps = steps_for(request, scenario, first);
  const int useful = most_useful_hosts(replicated(problem, first));
  if (first.schedule == Schedule::interleaved) {
    int hosts = useful;
    while (hosts > 2 && first.microbatches % hosts != 0) --hosts;
    check_microbatches(first, hosts);
  } else if (request.stages && !asked.global_batch) {
    check_microbatches(first, useful);
  }

  StepPlan best = best_of(problem, asked.global_batch ? steps : std::vector{first});
  if (best.plan.stages.empty()) {
    throw Error(describe_no_plan(best.plan) + explain_no_step(asked, scenario, first));
  }
  if (request.fills_stages && !asked.global_batch && hosts_in(best) < useful) {
    StepPlan wider = search_step(problem, first, {.least_hosts = useful});
    if (!wider.plan.stages.empty()) {
      wider.notes.push_back(describe_more_stages(wider.plan.stages, best.plan.stages));
      best = std::move(wider);
    }
  } else if (!request.fills_stages && !asked.global_batch) {
    best = with_spare_hosts(problem, steps, std::move(best));
  }
  note_spare_hosts(request, problem, best);
  return best;
}

}  // namespace shardprof
