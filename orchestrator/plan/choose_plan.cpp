#include "orchestrator/plan/choose_plan.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/choose_step.hpp"
#include "orchestrator/plan/consumers.hpp"
#include "orchestrator/plan/llama_cpp.hpp"
#include "orchestrator/plan/timing_search.hpp"
#include "orchestrator/results/doubts.hpp"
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
                               [](const Problem& wider) { return fits_with(wider, 0); });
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
    const std::pair named(scenario.model_name, scenario.problem.layers());
    if (std::exchange(model_, named).value_or(named) != named)
      throw Error("the results at the several batch sizes are not of the same model and layers");
  }

 private:
  std::optional<std::pair<std::string, int>> model_;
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

// Generation

struct Grouped {
  Plan plan;
  int groups = 1;
};

/// With this the batches, and so the passes, are smallest.
int most_groups_on(const Problem& problem, const Generation& generation) {
  return most_groups(problem, generation,
                     std::min<std::size_t>(problem.usable_hosts(), problem.cuts().size() - 1));
}

Problem step_on(const Problem& problem, const Generation& generation) {
  return Serving(problem, generation, most_groups_on(problem, generation)).step();
}

Problem one_token(const Scenario& scenario, const Generation& generation) {
  return problem_at(scenario.problem, Workload::decode(1, generation.typical_context()),
                    generation.gen);
}

/// The best by the scenario's objective, among those within the limit on the first token.
Grouped plan_tokens(const Scenario& scenario, const Generation& generation,
                    std::optional<double> ttft_s) {
  const Problem& problem = scenario.problem;
  const auto search = [&](const Serving& serving, const Timing& objective, double known_s) {
    std::optional<TimeLimit> limit;
    if (ttft_s) limit = {serving.time_to_first_token(), *ttft_s};
    return find_quickest_plan(serving.step(), objective, limit, known_s);
  };
  const int most = most_groups_on(problem, generation);
  if (scenario.objective == Objective::latency) {
    const Problem alone = one_token(scenario, generation);
    Grouped best{search(Serving(problem, generation, most), latency_of(alone), unlimited), most};
    if (best.plan.stages.empty()) return best;
    const int groups = best_groups(problem, generation, best.plan.stages);
    if (cost_of(Serving(problem, generation, groups).step(), best.plan.stages).fits)
      best.groups = groups;
    return best;
  }
  Grouped best;
  double best_s = unlimited;
  std::optional<double> bound_s;
  for (int groups = 1; groups <= most; ++groups) {
    const Serving serving(problem, generation, groups);
    const Timing objective = serving.time_per_token();
    const Plan plan = search(serving, objective, best_s);
    if (plan.bound_s) bound_s = std::min(*plan.bound_s, bound_s.value_or(unlimited));
    if (plan.stages.empty()) continue;
    constexpr double rounding = 1e-9;
    const double seconds = objective.seconds(plan.stages);
    const double margin_s =
        (plan.stages.size() < best.plan.stages.size() ? rounding : -rounding) * seconds;
    if (seconds < best_s + margin_s)
      std::tie(best, best_s) = std::pair(Grouped{plan, groups}, seconds);
  }
  best.plan.bound_s = bound_s ? std::optional(std::min(*bound_s, best_s)) : std::nullopt;
  return best;
}

/// Its stages are empty unless it keeps within both limits.
Grouped plan_tokens(const Scenario& scenario, const Generation& generation, const Limits& limits) {
  Grouped found = plan_tokens(scenario, generation, limits.ttft_s);
  Stages& stages = found.plan.stages;
  if (!stages.empty() && token_cost(scenario.problem, generation, found.groups, stages).tpot_s >
                             limits.tpot_s.value_or(unlimited)) {
    stages.clear();
  }
  return found;
}

Grouped settle_ties(const Scenario& scenario, const Limits& limits, Grouped found) {
  const Generation& generation = *scenario.generation;
  const Serving serving(scenario.problem, generation, found.groups);
  const Problem alone = one_token(scenario, generation);
  const Timing tpot = serving.time_per_token();
  const Timing objective = scenario.objective == Objective::latency ? latency_of(alone) : tpot;
  const TimeLimit ttft{serving.time_to_first_token(), limits.ttft_s.value_or(unlimited)};
  const auto is_within = [&](const Stages& stages) {
    return tpot.seconds(stages) <= limits.tpot_s.value_or(unlimited) &&
           ttft.timing.seconds(stages) <= ttft.most_s;
  };
  const auto search = [&](const Problem& step) { return find_quickest_plan(step, objective); };
  found.plan =
      settle_ties({serving.step(), {objective, tpot, ttft.timing}, is_within, search}, found.plan);
  return found;
}

Generation with_users(Generation generation, int users) {
  generation.users = users;
  return generation;
}

/// Where a larger batch is the quicker, a smaller one is given its time.
Problem with_rising_times(Problem problem) {
  for (HostType& type : problem.types) {
    for (LayerCost& layer : type.capacity.layers) layer.curves = layer.curves.rising_with_batch();
  }
  return problem;
}

/// More users can be served faster than fewer, so bisection gives only a bound to search down from.
int most_users(Scenario scenario, const Limits& limits, int most) {
  scenario.objective = Objective::throughput;
  Scenario hopeful = scenario;
  hopeful.problem = with_rising_times(scenario.problem);
  const auto serves = [&](const Scenario& one, int users) {
    return !plan_tokens(one, with_users(*one.generation, users), limits).plan.stages.empty();
  };
  int users = largest_where(1, most, [&](int count) { return serves(hopeful, count); });
  while (users > 0 && !serves(scenario, users)) --users;
  return users;
}

std::string describe_context(const Generation& asked, int context) {
  const Generation shorter = with_context(asked, context);
  return context >= asked.prompt + asked.gen
             ? fmt::format("a context of {}", context)
             : fmt::format("a context of {} (-p {} -n {})", context, shorter.prompt, shorter.gen);
}

/// Empty if memory is not what is lacking.
std::string explain_memory(const Problem& problem, const Generation& asked) {
  const auto step_of = [&](const Generation& one) { return step_on(problem, one); };
  if (fits_with(step_of(asked), 0)) return "";
  std::vector<std::string> ways;
  const auto longest_for = [&](const Generation& one) {
    return largest_where(2, one.context, [&](int length) {
      return fits_with(step_of(with_context(one, length)), 0);
    });
  };
  if (const int context = longest_for(asked); context > 0)
    ways.push_back(describe_context(asked, context));
  const int users = largest_where(
      1, asked.users, [&](int count) { return fits_with(step_of(with_users(asked, count)), 0); });
  if (users > 0) ways.push_back(counted(users, "user"));
  if (const int context = ways.empty() ? longest_for(with_users(asked, 1)) : 0; context > 0)
    ways.push_back("1 user at " + describe_context(asked, context));
  const std::string more =
      fmt::format("{} more memory on {}", format_bytes(memory_lacking(step_of(asked))),
                  problem.usable_hosts() > 1 ? "each host" : "the host");
  return fmt::format(
      "the memory of {} is too little for {} at a context of {}. It would fit with {}{}{}",
      counted(problem.usable_hosts(), "host"), counted(asked.users, "user"), asked.context,
      ways.empty() ? "" : join(ways, ", or with ") + ", or with ",
      ways.empty() ? more + "; no shorter context is enough" : more,
      describe_fewest_hosts(
          problem, [&](const Problem& wider) { return fits_with(step_on(wider, asked), 0); }));
}

std::string explain_limits(const Scenario& scenario, const Limits& limits) {
  const Generation& asked = *scenario.generation;
  if (const int users = most_users(scenario, limits, limits::users); users > 0) {
    return fmt::format("no plan for {} users is within the limits; they allow {}{}", asked.users,
                       counted(users, "user"),
                       users > asked.users ? ", as some larger batches are quicker" : "");
  }
  const Generation alone = with_users(asked, 1);
  const Serving serving(scenario.problem, alone, 1);
  const auto least = [&](const Timing& timing) {
    return format_seconds(timing.seconds(find_quickest_plan(serving.step(), timing).stages));
  };
  return fmt::format(
      "no plan is within the limits, even for one user: the first token takes at least {}, and "
      "each further one at least {}",
      least(serving.time_to_first_token()), least(serving.time_per_token()));
}

void warn_beyond_profile(const Scenario& scenario, int batch, Console& console) {
  const Generation& asked = *scenario.generation;
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    const Results& profile = scenario.profiles[type];
    std::int64_t largest = 1;
    for (const WorkloadPoint& point : profile.layer_row(1)->points)
      largest = std::max(largest, point.batch);
    const auto warn = [&](const char* what, std::int64_t wanted, std::int64_t measured,
                          const std::string& flag, const char* unsure) {
      if (wanted <= measured) return;
      console.warning(fmt::format(
          "a {} of {} is beyond the {} that {} has measured, so {} extrapolated; profile with {} "
          "{}",
          what, wanted, measured, fs::path(scenario.profile_files[type]).filename().string(),
          unsure, flag, wanted));
    };
    const Generation& measured = profile.generation.value();
    warn("prompt", asked.prompt, measured.prompt, "-p", "its time and memory are");
    const std::int64_t longest = longest_measured_context(profile, batch);
    warn("context", asked.context, longest, batch > 1 ? fmt::format("--users {} -c", batch) : "-c",
         asked.prompt + asked.gen > longest ? "the time per token is"
                                            : "the peak of a pass, unlike the cache, is");
    warn("batch", batch, largest, "--users", "the time per token is");
  }
}

void complete(Scenario& scenario, int groups, Console& console) {
  const Serving serving(scenario.problem, *scenario.generation, groups);
  scenario.groups = groups;
  scenario.problem = serving.step();
  scenario.batch_size = serving.group_sizes().front();
  warn_beyond_profile(scenario, scenario.batch_size, console);
}

/// The stages that share a token's work most equally, if `best` leaves hosts out.
Grouped on_every_host(const Scenario& scenario, Grouped best, Console& console) {
  const Generation& generation = *scenario.generation;
  const Problem step = step_on(scenario.problem, generation);
  Stages stages = find_plan(step).stages;
  if (Stages even = split_evenly(step, best.plan.stages, std::nullopt);
      even.size() > stages.size() && cost_of(step, even).fits) {
    stages = std::move(even);
  }
  if (stages.size() <= best.plan.stages.size()) return best;
  console.note(describe_more_stages(stages, best.plan.stages));
  return {{stages}, best_groups(scenario.problem, generation, stages)};
}

double answer_s(const Scenario& scenario, int groups, const Stages& stages) {
  const Generation& generation = *scenario.generation;
  if (stages.empty() || !cost_of(Serving(scenario.problem, generation, groups).step(), stages).fits)
    return unlimited;
  const TokenCost cost = token_cost(scenario.problem, generation, groups, stages);
  return cost.ttft_s + (generation.gen - 1) * cost.tpot_s;
}

/// With flash attention or without: whichever `cost_in` gives the less for, or else the first.
template <typename Cost>
void settle_attention(Scenario& scenario, const Cost& cost_in) {
  const std::vector<Scenario> ways = ways_to_attend(scenario);
  if (!ways.empty()) scenario = std::ranges::min(ways, {}, cost_in);
}

/// The setting was chosen for the first answer, but the conversations may fill their context.
void note_late_attention(const std::vector<Scenario>& ways, const Scenario& chosen,
                         const Stages& stages, Console& console) {
  const Generation& generation = *chosen.generation;
  const auto late_s = [&](const Scenario& way) {
    const Workload last = Workload::decode(generation.users, generation.context);
    return cost_of(problem_at(way.problem, last), stages).latency_s;
  };
  const Scenario& best = *std::ranges::min_element(ways, {}, late_s);
  if (late_s(chosen) <= (1 + worrying_share) * late_s(best)) return;
  console.note(
      fmt::format("at a context of {}, a token takes {}, but {} with --flash-attn {}; -p and -n "
                  "decide which is "
                  "taken",
                  generation.context, format_seconds(late_s(chosen)), format_seconds(late_s(best)),
                  best.profiles[0].llama_settings().flash_attention));
}

Plan plan_generation(const PlanRequest& request, Scenario& scenario, Console& console) {
  const Limits& limits = request.limits;
  const std::vector<Scenario> ways = ways_to_attend(scenario);
  const bool chooses_users = (limits.ttft_s || limits.tpot_s) && !request.generation.users;
  settle_attention(scenario, [&](const Scenario& one) {
    const Grouped found = plan_tokens(one, *one.generation, limits);
    return std::pair(chooses_users ? -most_users(one, limits, limits::users) : 0,
                     answer_s(one, found.groups, found.plan.stages));
  });
  Generation& generation = *scenario.generation;
  if (chooses_users) {
    generation.users = std::max(most_users(scenario, limits, limits::users), 1);
    if (generation.users == limits::users)
      console.note("the limits may allow more users, but no plan is for more than these");
  }
  Grouped found = plan_tokens(scenario, generation, limits);
  if (found.plan.stages.empty() && limits.tpot_s && scenario.objective == Objective::latency) {
    scenario.objective = Objective::throughput;
    found = plan_tokens(scenario, generation, limits);
    if (!found.plan.stages.empty())
      console.note("the plan with the least latency is over --max-tpot, so this is for throughput");
  }
  if (found.plan.stages.empty()) {
    const std::string memory = explain_memory(scenario.problem, generation);
    if (!memory.empty()) throw Error(describe_no_plan(found.plan) + memory);
    if (plan_tokens(scenario, generation, Limits{}).plan.stages.empty()) {
      throw Error("no plan fits: the model needs several hosts, but their links have no bandwidth");
    }
    throw Error(explain_limits(scenario, limits));
  }
  found = settle_ties(scenario, limits, std::move(found));
  if (request.fills_stages) found = on_every_host(scenario, std::move(found), console);
  if (ways.size() > 1) note_late_attention(ways, scenario, found.plan.stages, console);
  complete(scenario, found.groups, console);
  return found.plan;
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
  const Plan plan = scenario.problem.step ? plan_step(request, scenario, console)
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
      const double step_s = objective_s(scenario, plan_step(own, scenario, console).stages);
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
  settle_attention(scenario, [&](const Scenario& one) { return answer_s(one, 1, stages); });
  if (scenario.generation)
    complete(scenario, best_groups(scenario.problem, *scenario.generation, stages), console);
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
  const Serving serving(problem, *scenario.generation,
                        best_groups(problem, *scenario.generation, even.stages));
  even.cost = cost_of(serving.step(), even.stages);
  const double even_s = serving.time_per_token().seconds(even.stages);
  const double plan_s = token_cost(scenario, plan).tpot_s;
  if (plan_s > 0) even.gain = even_s / plan_s - 1;
  const bool is_within = even_s <= scenario.limits.tpot_s.value_or(unlimited) &&
                         serving.time_to_first_token().seconds(even.stages) <=
                             scenario.limits.ttft_s.value_or(unlimited);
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
