#include "orchestrator/plan/workloads/token_search.hpp"

#include <fmt/format.h>
#include <ranges>

namespace shardprof {
namespace {

/// With this many groups the batches, and so the passes, are smallest.
int most_groups_on(const Problem& problem, const Generation& generation) {
  return most_groups(generation,
                     std::min<std::size_t>(problem.usable_hosts(), problem.cuts().size() - 1));
}

/// Answers for any number of users, and keeps the times of the passes that it has met.
class TokenSearch {
 public:
  TokenSearch(const Problem& problem, const Generation& generation)
      : problem_(problem),
        hosts_({&problem}),
        search_(problem, hosts_),
        pass_(problem),
        prefill_(problem_at(problem, Workload::prefill(generation.prompt))),
        generation_(generation) {
    for (const HostType& type : problem.types) {
      for (const auto& [workload, cost] : type.capacity.layers[0].curves.points)
        largest_measured_batch_ = std::max(largest_measured_batch_, workload.batch);
    }
    set_users(generation.users);
  }

  void set_users(int users) {
    generation_.users = users;
    most_groups_ = most_groups_on(problem_, generation_);
    make_room(prefill_, prefill_, generation_, 0);
    fitting_ = fit_table(prefill_, hosts_);
    least_prompt_.reset();
  }

  /// Returns the first plan that it finds within the limits. If it `is_hasty`, it may miss one.
  Grouped any_within(const Limits& limits, bool is_hasty = false) {
    const double prompts = limits.tpot_s ? prompts_per_token(generation_) : 0;
    const Ticks for_tokens =
        ticks(limits.tpot_s.value_or(unlimited)) - (prompts > 0 ? prompts * least_prompt() : 0);
    Grouped found;
    const std::size_t rounds = is_hasty ? 1 : search_.rounds();
    for (std::size_t round = 0; round < rounds && found.plan.stages.empty(); ++round) {
      for_each_grouping(at_full_context(generation_), for_tokens, [&](int groups) {
        found = {{find(round, groups, question_for(Aim::limits, groups, limits), 1)}, groups};
        // The groups do not change the time of the first token.
        return found.plan.stages.empty() && (limits.tpot_s || groups != most_groups_);
      });
    }
    if (!found.plan.stages.empty()) first_groups_ = found.groups;
    return found;
  }

  /// The search proposes a plan for each number of groups, and the simulator decides among those.
  Grouped quickest(Objective objective, const Limits& limits) {
    constexpr double rounding = 1e-9;
    const Aim aim = objective == Objective::latency ? Aim::lone_token : Aim::token;
    Grouped best;
    double best_s = unlimited;
    Ticks known = unlimited;
    const auto consider = [&](const Grouped& found) {
      const Stages& stages = found.plan.stages;
      if (stages.empty()) return;
      const double seconds = aim == Aim::token
                                 ? token_cost(problem_, generation_, found.groups, stages).tpot_s
                                 : lone_token_s(problem_, generation_, stages);
      const bool is_simpler =
          std::pair(stages.size(), found.groups) <= std::pair(best.plan.stages.size(), best.groups);
      if (seconds >= best_s * (is_simpler ? 1 + rounding : 1 - rounding)) return;
      std::tie(best, best_s, known) = std::tuple(found, seconds, ticks_at_most(seconds));
    };
    const auto for_each_question = [&](const auto& answer) {
      if (aim == Aim::lone_token) return answer(most_groups_, question_for(aim, 1, limits));
      for_each_grouping(generation_, known, [&](int groups) {
        answer(groups, question_for(aim, groups, limits));
        return true;
      });
    };
    if (limits.are_on_tokens()) {
      consider(any_within(limits));
      if (best.plan.stages.empty() && !search_.covers_all_hosts()) consider(in_any_order(limits));
      if (best.plan.stages.empty()) return best;
    }
    search_.take_left_out();
    for (std::size_t round = 0; round < search_.rounds(); ++round) {
      for_each_question([&](int groups, const RouteQuestion& question) {
        consider({{find(round, groups, question, known)}, groups});
      });
    }
    Ticks bound = search_.take_left_out();
    if (search_.covers_all_hosts() && bound >= known) return best;
    if (best.plan.stages.empty()) consider(in_any_order(limits));
    if (!search_.covers_all_hosts()) {
      for_each_question([&](int /*groups*/, const RouteQuestion& question) {
        known = bound = search_.lower_bound(question, known);
      });
    }
    best.plan.bound_s = std::min(bound / ticks_per_s, best_s);
    return best;
  }

 private:
  /// What a question makes least: the time per token, that of a lone user, or the share of the
  /// limits.
  enum class Aim { token, lone_token, limits };

  struct Pass {
    PassTable table;
    std::optional<Ticks> least_latency;
  };

  Pass& pass(const Workload& workload, int span, double at_once) {
    if (!problem_.is_one_machine) at_once = 1;
    const auto [entry, is_new] =
        passes_.try_emplace({workload.tokens, workload.batch, workload.context, span, at_once});
    if (is_new) {
      set_pass(pass_, workload, span);
      pass_.most_at_once = at_once;
      entry->second.table = pass_table(pass_, hosts_);
      for (const StageTimes& times : entry->second.table) kept_times_ += times.size();
    }
    return entry->second;
  }

  Pass& token_pass(const Generation& generation, int batch, int groups) {
    return pass(Workload::decode(batch, generation.typical_context()), generation.gen, groups);
  }

  Measure tokens(const Generation& generation, int groups) {
    const int batch = generation.users / groups;
    const int larger = generation.users % groups;
    Measure measure;
    if (larger > 0)
      measure.passes.emplace_back(&token_pass(generation, batch + 1, groups).table, larger);
    measure.passes.emplace_back(&token_pass(generation, batch, groups).table, groups - larger);
    return measure;
  }

  Measure prompt(bool counts_latency) {
    const double at_once = prompts_at_once(problem_, generation_.users);
    return {{{&pass(Workload::prefill(generation_.prompt), 1, at_once).table, 1}}, counts_latency};
  }

  /// No plan is held up for less by one more prompt.
  Ticks least_prompt() {
    const auto objective = [](const Measured& times) { return times[0].round; };
    if (!least_prompt_)
      least_prompt_ = search_.lower_bound({&fitting_, {prompt(false)}, objective}, unlimited);
    return *least_prompt_;
  }

  RouteQuestion question_for(Aim aim, int groups, const Limits& limits) {
    RouteQuestion question{&fitting_};
    std::vector<Measure>& measures = question.measures;
    if (aim != Aim::limits)
      measures.push_back(
          tokens(aim == Aim::token ? generation_ : with_users(generation_, 1), groups));
    const std::size_t full = measures.size();
    if (limits.tpot_s) measures.push_back(tokens(at_full_context(generation_), groups));
    const std::size_t first = measures.size();
    const double prompts = limits.tpot_s ? prompts_per_token(generation_) : 0;
    if (limits.ttft_s || prompts > 0) {
      question.least[first].round = least_prompt();
      measures.push_back(prompt(limits.ttft_s.has_value()));
    }
    const Ticks most_token = std::max(ticks(limits.tpot_s.value_or(unlimited)), 0.5);
    const Ticks most_first = std::max(ticks(limits.ttft_s.value_or(unlimited)), 0.5);
    const auto share_of_limits = [=, users = generation_.users](const Measured& times) {
      const auto [latency, round] = times[first];
      const Ticks loaded = token_time(times[full].latency, times[full].round) + prompts * round;
      return std::max(loaded / most_token, first_token_time(users, latency, round) / most_first);
    };
    if (aim == Aim::limits) {
      question.objective = share_of_limits;
      return question;
    }
    question.objective = [](const Measured& times) {
      return token_time(times[0].latency, times[0].round);
    };
    if (limits.are_on_tokens())
      question.is_allowed = [=](const Measured& times) { return share_of_limits(times) <= 1; };
    return question;
  }

  /// Calls `visit` with each number of groups for which a token's latency can be within `most`, the
  /// likeliest first, until that returns false. `most` may fall meanwhile.
  template <typename Visit>
  void for_each_grouping(const Generation& generation, const Ticks& most, const Visit& visit) {
    constexpr std::size_t most_kept_times = 6'000'000;
    const int likeliest = std::min(first_groups_.value_or(problem_.usable_hosts()), most_groups_);
    for (int next = most_groups_ + 1; next >= 1; --next) {
      if (next == likeliest) continue;
      if (kept_times_ > most_kept_times) std::tie(passes_, kept_times_) = std::pair(Passes(), 0);
      const int groups = next > most_groups_ ? likeliest : next;
      const int batch = (generation.users + groups - 1) / groups;
      Pass& largest = token_pass(generation, batch, groups);
      if (!largest.least_latency) largest.least_latency = search_.least_latency(largest.table);
      if (*largest.least_latency <= most) {
        if (!visit(groups)) return;
      } else if (groups == next && batch >= largest_measured_batch_ && !problem_.is_one_machine) {
        return;  // Beyond the measured batches, a larger one is never quicker.
      }
    }
  }

  /// A prompt nearly always needs more memory than a token of any group, so the question has the
  /// memory of a prompt. Only if the plan does not fit is it asked again with that of the group.
  Stages find(std::size_t round, int groups, RouteQuestion question, double known) {
    Stages stages = hosts_.stages_of(search_.find(round, question, known).route);
    if (stages.empty() || serving_cost(problem_, generation_, groups, stages).fits) return stages;
    const FitTable fitting = fit_table(Serving(problem_, generation_, groups).step(), hosts_);
    question.fitting = &fitting;
    return hosts_.stages_of(search_.find(round, question, known).route);
  }

  /// That search takes the hosts in any order, so it finds a plan where only an odd one has room.
  Grouped in_any_order(const Limits& limits) const {
    const Stages stages = find_plan(with_smallest_groups(problem_, generation_)).stages;
    if (stages.empty()) return {};
    const int groups = best_groups(problem_, generation_, stages);
    return is_within(problem_, generation_, limits, groups, stages) ? Grouped{{stages}, groups}
                                                                    : Grouped();
  }

  /// The key has the workload's tokens, batch and context, its span, and the stages at work at
  /// once.
  using Passes = std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t, int, double>, Pass>;

  const Problem& problem_;
  HostKinds hosts_;
  TimingSearch search_;
  Problem pass_;  // It is set to each pass in turn.
  Problem prefill_;
  Generation generation_;
  std::int64_t largest_measured_batch_ = 1;
  int most_groups_ = 1;
  std::optional<int> first_groups_;
  FitTable fitting_;
  std::optional<Ticks> least_prompt_;
  Passes passes_;
  std::size_t kept_times_ = 0;
};

/// Where a larger batch is the quicker, a smaller one is given its time.
Problem with_rising_times(Problem problem) {
  for (HostType& type : problem.types) {
    for (LayerCost& layer : type.capacity.layers) layer.curves = layer.curves.rising_with_batch();
  }
  return problem;
}

/// Tells whether so many users can be served within the limits.
std::function<bool(int)> serves(TokenSearch& search, const Limits& limits, bool is_hasty = false) {
  return [&, is_hasty](int users) {
    search.set_users(users);
    return !search.any_within(limits, is_hasty).plan.stages.empty();
  };
}

std::string describe_context(const Generation& asked, int context) {
  const Generation shorter = with_context(asked, context);
  return context >= asked.prompt + asked.gen
             ? fmt::format("a context of {}", context)
             : fmt::format("a context of {} (-p {} -n {})", context, shorter.prompt, shorter.gen);
}

}  // namespace

Generation with_users(Generation generation, int users) {
  generation.users = users;
  return generation;
}

Problem with_smallest_groups(const Problem& problem, const Generation& generation) {
  return Serving(problem, generation, most_groups_on(problem, generation)).step();
}

bool is_within(const Problem& problem, const Generation& generation, const Limits& limits,
               int groups, const Stages& stages) {
  return (!limits.tpot_s || loaded_tpot_s(problem, generation, groups, stages) <= *limits.tpot_s) &&
         (!limits.ttft_s ||
          token_cost(problem, generation, groups, stages).ttft_s <= *limits.ttft_s);
}

Grouped plan_tokens(const Problem& problem, const Generation& generation, Objective objective,
                    const Limits& limits) {
  TokenSearch search(problem, generation);
  if (objective == Objective::throughput) return search.quickest(objective, limits);
  Grouped best = search.quickest(objective, {.ttft_s = limits.ttft_s});
  const Stages& stages = best.plan.stages;
  if (stages.empty()) return best;
  const int groups = best_groups(problem, generation, stages);
  if (serving_cost(problem, generation, groups, stages).fits) best.groups = groups;
  return is_within(problem, generation, {.tpot_s = limits.tpot_s}, best.groups, stages) ? best
                                                                                        : Grouped();
}

// More users can be served faster than fewer, so bisection gives only a bound to search down from.
int most_users(const Problem& problem, const Generation& generation, const Limits& limits,
               int most) {
  constexpr int most_steps = 64;
  int users = 0;
  {
    const Problem hopeful = with_rising_times(problem);
    TokenSearch search(hopeful, generation);
    users = largest_where(1, most, serves(search, limits, true));
    users += largest_where(1, most - users,
                           [&](int more) { return serves(search, limits)(users + more); });
  }
  TokenSearch search(problem, generation);
  const std::function<bool(int)> is_served = serves(search, limits);
  for (int steps = 0; steps < most_steps; ++steps, --users) {
    if (users == 0 || is_served(users)) return users;
  }
  return largest_where(1, users, is_served);
}

std::string describe_what_fits(const Generation& asked, int hosts, double lacking_bytes,
                               const Fits& fits) {
  std::vector<std::string> ways;
  const auto longest_for = [&](const Generation& one) {
    return longest_where(one.context, [&](int length) { return fits(with_context(one, length)); });
  };
  if (const int context = longest_for(asked); context > 0)
    ways.push_back(describe_context(asked, context));
  const int users =
      largest_where(1, asked.users, [&](int count) { return fits(with_users(asked, count)); });
  if (users > 0) ways.push_back(counted(users, "user"));
  if (const int context = ways.empty() ? longest_for(with_users(asked, 1)) : 0; context > 0)
    ways.push_back("1 user at " + describe_context(asked, context));
  const std::string more = fmt::format("{} more memory on {}", format_bytes(lacking_bytes),
                                       hosts > 1 ? "each host" : "the host");
  return fmt::format(
      "the memory of {} is too little for {} at a context of {}. It would fit with {}{}",
      counted(hosts, "host"), counted(asked.users, "user"), asked.context,
      ways.empty() ? "" : join(ways, ", or with ") + ", or with ",
      ways.empty() ? more + "; no shorter context is enough" : more);
}

std::string explain_memory(const Problem& problem, const Generation& asked) {
  const auto fits = [](const Problem& hosts, const Generation& one) {
    return fits_with(with_smallest_groups(hosts, one), 0);
  };
  if (fits(problem, asked)) return "";
  return describe_what_fits(asked, problem.usable_hosts(),
                            memory_lacking(with_smallest_groups(problem, asked)),
                            std::bind_front(fits, std::cref(problem))) +
         describe_fewest_hosts(problem, [&](const Problem& wider) { return fits(wider, asked); });
}

std::string describe_limits(const Generation& asked, int users,
                            const std::function<TokenCost()>& least) {
  if (users > 0) {
    return fmt::format("no plan for {} users is within the limits; they allow {}{}", asked.users,
                       counted(users, "user"),
                       users > asked.users ? ", as some larger batches are quicker" : "");
  }
  const TokenCost cost = least();
  return fmt::format(
      "no plan is within the limits, even for one user: the first token takes at least {}, and "
      "each further one at least {} at a context of {}",
      format_seconds(cost.ttft_s), format_seconds(cost.tpot_s), asked.context);
}

std::string explain_limits(const Problem& problem, const Generation& asked, int users) {
  return describe_limits(asked, users, [&] {
    const Serving serving(problem, with_users(asked, 1), 1);
    const Problem full = problem_at(problem, Workload::decode(1, asked.context));
    const auto least = [&](const Timing& timing) {
      return timing.seconds(find_quickest_plan(serving.step(), timing).stages);
    };
    return TokenCost{least(serving.time_to_first_token()), least(latency_of(full))};
  });
}

}  // namespace shardprof
