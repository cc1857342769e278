#include "orchestrator/plan/choose_tokens.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/certainty.hpp"
#include "orchestrator/plan/consumers.hpp"
#include "orchestrator/plan/llama_cpp.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/timing_search.hpp"

namespace shardprof {
namespace {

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

bool is_within(const Problem& problem, const Generation& generation, const Limits& limits,
               int groups, const Stages& stages) {
  return (!limits.tpot_s || loaded_tpot_s(problem, generation, groups, stages) <= *limits.tpot_s) &&
         (!limits.ttft_s ||
          token_cost(problem, generation, groups, stages).ttft_s <= *limits.ttft_s);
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

/// For limits that include one on the time per token: of the plans within them, the quickest at the
/// full context. `least_prompt_s` is a bound on the time that a prompt holds any plan up.
///
/// That time has a part for the tokens and one for the prompts. If the plan with the quickest
/// tokens is over the limit, any that is within it must have quicker prompts, so the search asks
/// for those.
Plan plan_under_load(const Problem& problem, const Generation& generation, const Limits& limits,
                     int groups, double least_prompt_s) {
  const Serving serving(problem, generation, groups);
  const Serving full(problem, at_full_context(generation), groups);
  const Timing token = full.time_per_token();
  const Timing prompt = serving.time_per_prompt();
  const Timing first = serving.time_to_first_token();
  const double prompts = prompts_per_token(generation);
  const double limit_s = limits.tpot_s.value();
  const double most_token_s = limit_s - prompts * least_prompt_s;
  std::optional<double> most_prompt_s;
  while (most_token_s > 0) {
    const auto share_of_limits = [&](double latency, double round) {
      return std::max(most_prompt_s ? prompt.combine(latency, round) / *most_prompt_s : 0,
                      limits.ttft_s ? first.combine(latency, round) / *limits.ttft_s : 0);
    };
    std::optional<TimeLimit> limit;
    if (most_prompt_s || limits.ttft_s) limit = {{prompt.passes, share_of_limits}, 1};
    Plan plan = find_quickest_plan(serving.step(), token, limit, most_token_s);
    if (plan.stages.empty() || is_within(problem, generation, limits, groups, plan.stages))
      return plan;
    const double left_s = limit_s - token.seconds(plan.stages);
    if (prompts == 0 || left_s <= 0 || left_s / prompts >= most_prompt_s.value_or(unlimited)) break;
    most_prompt_s = left_s / prompts;
  }
  return {};
}

/// The same over all numbers of groups. With `takes_any` it stops at the first plan that it finds.
Grouped plan_under_load(const Problem& problem, const Generation& generation, const Limits& limits,
                        bool takes_any) {
  const int most = most_groups_on(problem, generation);
  const Serving smallest(problem, generation, most);
  const Timing prompt = smallest.time_per_prompt();
  const Plan for_prompts = find_quickest_plan(smallest.step(), prompt);
  if (for_prompts.stages.empty()) return {};
  const double least_prompt_s = for_prompts.bound_s.value_or(prompt.seconds(for_prompts.stages));
  Grouped best;
  double best_s = unlimited;
  for (int groups = 1; groups <= most && !(takes_any && best_s < unlimited); ++groups) {
    Plan plan = plan_under_load(problem, generation, limits, groups, least_prompt_s);
    if (plan.stages.empty()) continue;
    const double seconds = token_cost(problem, generation, groups, plan.stages).tpot_s;
    if (seconds < best_s) std::tie(best, best_s) = std::pair(Grouped{plan, groups}, seconds);
  }
  return best;
}

/// Its stages are empty unless it keeps within both limits.
Grouped plan_tokens(const Scenario& scenario, const Generation& generation, const Limits& limits) {
  const Problem& problem = scenario.problem;
  Grouped found = plan_tokens(scenario, generation, limits.ttft_s);
  const Stages& stages = found.plan.stages;
  if (stages.empty() || !limits.tpot_s ||
      is_within(problem, generation, limits, found.groups, stages))
    return found;
  if (scenario.objective == Objective::latency) return {};
  Grouped loaded = plan_under_load(problem, generation, limits, false);
  loaded.plan.bound_s = found.plan.bound_s;
  return loaded;
}

Grouped settle_ties(const Scenario& scenario, Grouped found, bool keeps_hosts) {
  const Generation& generation = *scenario.generation;
  const Serving serving(scenario.problem, generation, found.groups);
  const Problem alone = one_token(scenario, generation);
  const Timing tpot = serving.time_per_token();
  const Timing objective = scenario.objective == Objective::latency ? latency_of(alone) : tpot;
  Choice choice{
      serving.step(), {objective, tpot, serving.time_to_first_token()}, [&](const Stages& stages) {
        return is_within_limits(scenario, found.groups, stages);
      }};
  if (!keeps_hosts)
    choice.search = [&](const Problem& step) { return find_quickest_plan(step, objective); };
  found.plan = settle_ties(choice, found.plan);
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

int users_allowed(const Scenario& scenario) {
  return scenario.llama_hosts.empty() ? limits::users : llama_most_users;
}

/// More users can be served faster than fewer, so bisection gives only a bound to search down from.
int most_users(Scenario scenario, const Limits& limits) {
  scenario.objective = Objective::throughput;
  Scenario hopeful = scenario;
  hopeful.problem = with_rising_times(scenario.problem);
  const auto serves = [&](const Scenario& one, int users) {
    const Generation generation = with_users(*one.generation, users);
    return !(limits.tpot_s ? plan_under_load(one.problem, generation, limits, true)
                           : plan_tokens(one, generation, limits))
                .plan.stages.empty();
  };
  int users =
      largest_where(1, users_allowed(scenario), [&](int count) { return serves(hopeful, count); });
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
    return longest_where(
        one.context, [&](int length) { return fits_with(step_of(with_context(one, length)), 0); });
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
  if (const int users = most_users(scenario, limits); users > 0) {
    return fmt::format("no plan for {} users is within the limits; they allow {}{}", asked.users,
                       counted(users, "user"),
                       users > asked.users ? ", as some larger batches are quicker" : "");
  }
  const Generation alone = with_users(asked, 1);
  const Serving serving(scenario.problem, alone, 1);
  const Serving full(scenario.problem, at_full_context(alone), 1);
  const auto least = [&](const Timing& timing) {
    return format_seconds(timing.seconds(find_quickest_plan(serving.step(), timing).stages));
  };
  return fmt::format(
      "no plan is within the limits, even for one user: the first token takes at least {}, and "
      "each further one at least {} at a context of {}",
      least(serving.time_to_first_token()), least(full.time_per_token()), alone.context);
}

std::int64_t largest_measured_batch(const Results& profile) {
  std::int64_t largest = 1;
  for (const WorkloadPoint& point : profile.layer_row(1)->points)
    largest = std::max(largest, point.batch);
  return largest;
}

void warn_beyond_profile(const Scenario& scenario, int batch, Console& console) {
  const Generation& asked = *scenario.generation;
  for (std::size_t type = 0; type < scenario.profiles.size(); ++type) {
    const Results& profile = scenario.profiles[type];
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
    // llama.cpp's buffers are measured up to the model's longest context.
    const int context = profile.under_llama_cpp() && !asked.is_context_given
                            ? asked.prompt + asked.gen
                            : asked.context;
    warn("context", context, longest, batch > 1 ? fmt::format("--users {} -c", batch) : "-c",
         asked.prompt + asked.gen > longest ? "the time per token is"
                                            : "the peak of a pass, unlike the cache, is");
    warn("batch", batch, largest_measured_batch(profile), "--users", "the time per token is");
  }
}

void complete(Scenario& scenario, int groups, Console& console) {
  const Serving serving(scenario.problem, *scenario.generation, groups);
  scenario.groups = groups;
  scenario.problem = serving.step();
  scenario.batch_size = serving.group_sizes().front();
  warn_beyond_profile(scenario, scenario.batch_size, console);
}

/// The stages that share a token's work most equally, if `best` leaves hosts out. With
/// `at_any_cost` they include hosts that only slow it down.
Grouped on_every_host(const Scenario& scenario, Grouped best, bool at_any_cost, Console& console) {
  const Generation& generation = *scenario.generation;
  const Problem step = step_on(scenario.problem, generation);
  Stages stages = find_plan(step).stages;
  if (Stages even = split_evenly(step, best.plan.stages, std::nullopt);
      at_any_cost && even.size() > stages.size() && cost_of(step, even).fits) {
    stages = std::move(even);
  }
  if (stages.size() <= best.plan.stages.size()) return best;
  const int groups = best_groups(scenario.problem, generation, stages);
  if (!is_within_limits(scenario, groups, stages)) return best;
  if (at_any_cost) console.note(describe_more_stages(stages, best.plan.stages));
  return {{stages}, groups};
}

/// The mean of the first answer and of the one that fills the context. Infinite if it has no room.
double mean_answer_s(const Scenario& scenario, int groups, const Stages& stages) {
  const Generation& generation = *scenario.generation;
  if (stages.empty() || !cost_of(Serving(scenario.problem, generation, groups).step(), stages).fits)
    return unlimited;
  Generation last = generation;
  last.prompt = generation.context - generation.gen;
  TokenCost cost = token_cost(scenario.problem, generation, groups, stages);
  cost.tpot_s = (cost.tpot_s + token_cost(scenario.problem, last, groups, stages).tpot_s) / 2;
  return cost.answer_s(generation);
}

/// With flash attention or without: whichever `cost_in` gives the less for, or else the first.
template <typename Cost>
void settle_attention(Scenario& scenario, const Cost& cost_in) {
  const std::vector<Scenario> ways = ways_to_attend(scenario);
  if (!ways.empty()) scenario = std::ranges::min(ways, {}, cost_in);
}

/// For a server whose load is not stated: enough users to give every stage a batch of the largest
/// size that was measured, or as many as fit.
int usual_load(const Scenario& scenario) {
  std::int64_t batch = limits::users;
  for (const Results& profile : scenario.profiles)
    batch = std::min(batch, largest_measured_batch(profile));
  const auto most = static_cast<int>(
      std::min<std::int64_t>(batch * scenario.problem.usable_hosts(), limits::users));
  return std::max(
      largest_where(1, most,
                    [&](int users) {
                      return fits_with(
                          step_on(scenario.problem, with_users(*scenario.generation, users)), 0);
                    }),
      1);
}

/// For llama.cpp when no context is stated. Like its own `--fit`, a plan keeps room for 4,096
/// tokens before it puts more layers on the quicker devices.
int least_useful_context(const Scenario& scenario) {
  constexpr int useful = 4096;
  const Generation& generation = *scenario.generation;
  int context = generation.context;
  for (const Scenario& way : ways_to_attend(scenario)) {
    const auto fits = [&](int length) {
      return fits_with(step_on(way.problem, with_context(generation, length)), 0);
    };
    context = std::max(
        context, longest_where(static_cast<int>(tokens_kept(useful, generation.positions)), fits));
  }
  return context;
}

/// The longest for which the plan has room and keeps within the limits, up to the model's.
int longest_useful_context(const Scenario& scenario, const Grouped& found, double most_main_bytes) {
  const Generation& generation = *scenario.generation;
  const Stages& stages = found.plan.stages;
  const auto passes = [&](int length) {
    const Generation longer = with_context(generation, length);
    const PipelineCost cost =
        cost_of(Serving(scenario.problem, longer, found.groups).step(), stages);
    return cost.fits && cost.stages[0].memory_bytes <= most_main_bytes &&
           is_within(scenario.problem, longer, scenario.limits, found.groups, stages);
  };
  const auto most = static_cast<int>(std::min<std::int64_t>(generation.positions, limits::tokens));
  return std::max(longest_where(most, passes), generation.context);
}

/// Throws if no plan fits or keeps within the limits.
Grouped plan_tokens_or_explain(Scenario& scenario, Console& console) {
  const Generation& generation = *scenario.generation;
  const Limits& limits = scenario.limits;
  Grouped found = plan_tokens(scenario, generation, limits);
  if (found.plan.stages.empty() && limits.tpot_s && scenario.objective == Objective::latency) {
    scenario.objective = Objective::throughput;
    found = plan_tokens(scenario, generation, limits);
    if (!found.plan.stages.empty())
      console.note("the plan with the least latency is over --max-tpot, so this is for throughput");
  }
  if (!found.plan.stages.empty()) return found;
  if (const std::string memory = explain_memory(scenario.problem, generation); !memory.empty())
    throw Error(describe_no_plan(found.plan) + memory + describe_reserves(scenario.problem));
  if (plan_tokens(scenario, generation, Limits{}).plan.stages.empty())
    throw Error("no plan fits: the model needs several hosts, but their links have no bandwidth");
  throw Error(explain_limits(scenario, limits));
}

}  // namespace

Problem one_token(const Scenario& scenario, const Generation& generation) {
  return problem_at(scenario.problem, Workload::decode(1, generation.typical_context()),
                    generation.gen);
}

bool is_within_limits(const Scenario& scenario, int groups, const Stages& stages) {
  return is_within(scenario.problem, scenario.generation.value(), scenario.limits, groups, stages);
}

Plan plan_generation(const PlanRequest& request, Scenario& scenario, Console& console) {
  const Limits& limits = request.limits;
  const bool chooses_users = limits.are_on_tokens() && !request.generation.users;
  const bool chooses_context =
      !scenario.llama_hosts.empty() && !scenario.generation->is_context_given;
  const bool is_server = counts_blocks(scenario.consumer) && !request.generation.users &&
                         scenario.objective == Objective::throughput;
  if (chooses_context && !limits.are_on_tokens())
    scenario.generation->context = least_useful_context(scenario);
  settle_attention(scenario, [&](const Scenario& one) {
    const Grouped found = plan_tokens(one, *one.generation, limits);
    return std::pair(chooses_users ? -most_users(one, limits) : 0,
                     mean_answer_s(one, found.groups, found.plan.stages));
  });
  Generation& generation = *scenario.generation;
  if (chooses_users) {
    generation.users = std::max(most_users(scenario, limits), 1);
    if (generation.users == users_allowed(scenario))
      console.note("the limits may allow more users, but no plan is for more than these");
  } else if (is_server && generation.users == 1) {
    generation.users = usual_load(scenario);
  }
  Grouped found = settle_ties(scenario, plan_tokens_or_explain(scenario, console), is_server);
  if (request.fills_stages || is_server)
    found = on_every_host(scenario, std::move(found), request.fills_stages, console);
  if (chooses_context)
    generation.context = longest_useful_context(scenario, found, request.most_main_bytes);
  complete(scenario, found.groups, console);
  return found.plan;
}

void adopt_generation_stages(Scenario& scenario, const Stages& stages, Console& console) {
  for (const Stage& stage : stages) {
    if (scenario.llama_hosts.empty() || !parts_shared_cache(scenario, stage.layers.last)) continue;
    throw UsageError(fmt::format(
        "a cut after layer {} parts blocks from the cache that they read, which llama.cpp would "
        "send for every token; cut elsewhere",
        stage.layers.last));
  }
  settle_attention(scenario, [&](const Scenario& one) { return mean_answer_s(one, 1, stages); });
  complete(scenario, best_groups(scenario.problem, *scenario.generation, stages), console);
}

}  // namespace shardprof
