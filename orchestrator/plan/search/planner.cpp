#include "orchestrator/plan/search/planner.hpp"

#include <bit>
#include <cmath>
#include <fmt/format.h>
#include <map>
#include <set>

#include "common/error.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/search/routes.hpp"

namespace shardprof {

int largest_where(int least, int most, const std::function<bool(int)>& passes) {
  if (least > most || !passes(least)) return 0;
  // Doubling first, since the answer is usually far below the limit.
  for (bool is_bounded = false; least < most;) {
    const int next = is_bounded ? least + (most - least + 1) / 2 : std::min(2 * least, most);
    if (passes(next)) {
      least = next;
    } else {
      most = next - 1;
      is_bounded = true;
    }
  }
  return least;
}

int longest_where(int most, const std::function<bool(int)>& passes) {
  for (int length = most, above = most + 1; length >= 2;) {
    if (passes(length)) return largest_where(length, above - 1, passes);
    above =
        std::exchange(length, static_cast<int>(std::bit_floor(static_cast<unsigned>(length - 1))));
  }
  return 0;
}

double rounded_up(double bytes) {
  const double unit = std::max(1.0, std::pow(10, std::floor(std::log10(bytes + 1)) - 2));
  return (std::floor(bytes / unit) + 1) * unit;
}

std::string describe_no_plan(const Plan& plan) {
  return plan.bound_s.value_or(unlimited) == unlimited
             ? "no plan fits: "
             : "no plan was found, though the problem is too large to rule one out: ";
}

std::string describe_more_stages(const Stages& run, const Stages& planned) {
  return fmt::format("{} are run, though `plan` would take {}, which is no slower",
                     counted(std::ssize(run), "stage"), planned.size());
}

Stages cut_in_order(const Problem& problem, Stages stages) {
  const std::vector<int> cuts = problem.cuts();
  // For so many stages up to each cut: their slowest time, the sum of their squares, and the cut
  // before.
  using Best = std::tuple<double, double, std::size_t>;
  std::vector best(stages.size() + 1, std::vector(cuts.size(), Best{unlimited, 0, 0}));
  best[0][0] = {};
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const Capacity& capacity = problem.types[stages[i].type].capacity;
    for (std::size_t from = 0; from + 1 < cuts.size(); ++from) {
      const auto [slowest_s, all_s, before] = best[i][from];
      if (slowest_s == unlimited) continue;
      StageModel stage(problem, capacity, {cuts[from] + 1, cuts[from + 1]});
      for (std::size_t to = from + 1; to < cuts.size(); ++to) {
        stage.extend_to(cuts[to]);
        if (stage.least_bytes() >= capacity.memory_bytes) break;
        if (stage.bytes() >= capacity.memory_bytes) continue;
        const double own_s = std::max({stage.compute_s(), stage.send_s(), stage.receive_s()});
        best[i + 1][to] =
            std::min(best[i + 1][to], {std::max(slowest_s, own_s), all_s + own_s * own_s, from});
      }
    }
  }
  if (std::get<0>(best.back().back()) == unlimited) return {};
  for (std::size_t i = stages.size(), to = cuts.size() - 1; i > 0; --i) {
    const std::size_t from = std::get<2>(best[i][to]);
    stages[i - 1].layers = {cuts[from] + 1, cuts[std::exchange(to, from)]};
  }
  return stages;
}

Stages split_evenly(const Problem& problem, Stages stages,
                    std::optional<std::size_t> spared_at_end) {
  const std::vector<int> cuts = problem.cuts();
  const std::size_t parts = cuts.size() - 1;
  stages.resize(problem.hosts_for(stages.size()));
  std::set<std::pair<std::size_t, std::string>> used;
  for (const Stage& stage : stages) used.emplace(stage.type, stage.host);
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    for (const std::string& host : problem.types[type].hosts) {
      if (!used.contains({type, host})) stages.push_back({type, host});
    }
  }
  const std::size_t hosts = std::min(
      {stages.size(), problem.hosts_for(parts), static_cast<std::size_t>(problem.most_stages)});
  stages.resize(hosts * problem.stages_per_host());
  for (std::size_t i = hosts; i < stages.size(); ++i) stages[i] = stages[i - hosts];
  const std::size_t left_over = parts % stages.size();
  const std::size_t first_longer = spared_at_end ? stages.size() - *spared_at_end - left_over : 0;
  std::size_t from = 0;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const bool is_longer = i >= first_longer && i < first_longer + left_over;
    const std::size_t to = from + parts / stages.size() + (is_longer ? 1 : 0);
    stages[i].layers = {cuts[from] + 1, cuts[to]};
    from = to;
  }
  return stages;
}

namespace {

/// Enough for any stage, unless its host was too small to measure one of its layers.
constexpr double plenty_bytes = 1e18;

/// The stage that comes nearest to fitting, among those that hold some layers.
struct Shortfall {
  double lacking_bytes = unlimited;
  const HostType* type = nullptr;
};

/// For the layers between each two cuts. More layers can take less memory, by a smaller buffer.
std::vector<Shortfall> find_shortfalls(const Problem& problem, const std::vector<int>& cuts) {
  std::vector<Shortfall> shortfalls(cuts.size() - 1);
  for (const HostType& type : problem.types) {
    const auto alone = [&](std::size_t from) {
      return StageModel(problem, type.capacity, {cuts[from] + 1, cuts[from + 1]});
    };
    double most_alone = 0;
    for (std::size_t from = 0; from < shortfalls.size(); ++from) {
      most_alone = std::max(most_alone, alone(from).bytes());
    }
    for (std::size_t from = 0; from < shortfalls.size() && !type.hosts.empty(); ++from) {
      StageModel stage = alone(from);
      std::vector<double> needs;
      for (std::size_t to = from + 1; to < cuts.size(); ++to) {
        stage.extend_to(cuts[to]);
        if (stage.least_bytes() > most_alone) break;
        needs.push_back(stage.bytes());
      }
      double lacking = unlimited;
      for (std::size_t i = needs.size(); i-- > 0;) {
        lacking = std::min(lacking, needs[i] - type.capacity.memory_bytes);
        if (lacking < shortfalls[from + i].lacking_bytes) shortfalls[from + i] = {lacking, &type};
      }
    }
  }
  return shortfalls;
}

/// The least that every host needs added. With enough, one host holds the whole model.
double lacking_bytes(const Problem& problem) {
  constexpr double precision = 1e-3;
  double low = 0;
  double high = plenty_bytes;
  for (const HostType& type : problem.types) {
    if (type.hosts.empty()) continue;
    const StageModel stage(problem, type.capacity, {1, problem.layers()});
    high = std::min(high, stage.bytes() - type.capacity.memory_bytes + 1);
  }
  while (high - low > std::max(1.0, precision * high)) {
    const double middle = (low + high) / 2;
    (fits_with(problem, middle) ? high : low) = middle;
  }
  return high;
}

std::string explain_total(const Problem& problem) {
  const double lacking = lacking_bytes(problem);
  const std::string hosts = counted(problem.usable_hosts(), "host");
  if (problem.types.size() > 1) {
    return fmt::format("the model needs {} more memory on each of {}, or more hosts",
                       format_bytes(rounded_up(lacking)), hosts);
  }
  const double given = problem.types[0].capacity.memory_bytes;
  return fmt::format(
      "on {} the model needs {} of memory each, but they have {}; add memory or hosts", hosts,
      format_bytes(rounded_up(given + lacking)), format_bytes(given));
}

}  // namespace

Plan find_plan(const Problem& problem, double largest_exact) {
  const StageTable table(problem);
  if (exact_search_size(HostCounts::of(table), table.goal()) <= largest_exact) {
    return {table.stages_of(find_best_route(table).value_or(Route{}))};
  }
  const BoundedRoute found = find_good_route(table);
  return {table.stages_of(found.route.value_or(Route{})), found.bound / ticks_per_s};
}

bool fits_with(const Problem& problem, double more_bytes) {
  const StageTable table(problem, more_bytes);
  if (exact_search_size(HostCounts::of(table), table.goal()) > largest_exact_search) {
    return finds_fitting_route(table);
  }
  return has_route(table, table.moves_within(any_time));
}

double memory_lacking(const Problem& problem) { return rounded_up(lacking_bytes(problem)); }

std::string describe_fewest_hosts(const Problem& problem,
                                  const std::function<bool(const Problem&)>& fits) {
  if (problem.is_one_machine) return "";  // More of its hosts have no more memory.
  const int parts = static_cast<int>(problem.cuts().size()) - 1;
  // Up to `most`, or one more if none will do.
  const auto fewest = [&](int most, const std::function<Problem(int)>& with) {
    if (most < 1 || !fits(with(most))) return most + 1;
    return 1 + largest_where(1, most, [&](int count) { return !fits(with(count)); });
  };
  const auto with_stages = [&](int count) {
    Problem wider = problem;
    wider.most_stages = count;
    return wider;
  };
  const int listed = with_stages(limits::hosts).usable_hosts();
  const int usable = std::min(listed, parts);
  if (const int stages = listed > problem.most_stages ? fewest(usable, with_stages) : usable + 1;
      stages <= usable)
    return fmt::format(". The fewest hosts that would do are {0}: --stages {0}", stages);

  const int most = std::min(parts, limits::hosts - listed);
  std::multimap<int, std::string> ways;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    const int more = fewest(most, [&](int count) {
      Problem wider = with_stages(limits::hosts);
      wider.types[type].hosts.resize(problem.types[type].hosts.size() + count);
      return wider;
    });
    if (more <= most) ways.emplace(more, problem.types[type].name);
  }
  if (ways.empty()) return "";
  const auto& [more, name] = *ways.begin();
  if (problem.types.size() == 1)
    return fmt::format(". The fewest such hosts that would do are {}", listed + more);
  return fmt::format(
      ". The fewest hosts to add are {0} of the type {1}: --add {0}:{1}{2}", more, name,
      problem.most_stages < listed + more ? fmt::format(" --stages {}", listed + more) : "");
}

void refuse_if_unmeasured(const Problem& problem) {
  std::vector<std::string> gaps;
  for (const HostType& type : problem.types) {
    const auto& layers = type.capacity.layers;
    const auto found = std::ranges::find(layers, unlimited, &LayerCost::overhead_bytes);
    if (found != layers.end())
      gaps.push_back(fmt::format("{} for layer {}", type.name, found - layers.begin() + 1));
  }
  if (gaps.empty() || fits_with(problem, plenty_bytes)) return;
  throw Error(fmt::format(
      "no plan fits: each would put a layer on a host that was too small to measure it ({}){}",
      join(gaps, ", "),
      describe_fewest_hosts(problem, [](const Problem& wider) { return fits_with(wider, 0); })));
}

std::string explain_obstacle(const Problem& problem, const std::vector<std::string>& names) {
  const std::vector<int> cuts = problem.cuts();
  const std::vector<Shortfall> shortfalls = find_shortfalls(problem, cuts);
  const auto worst = std::ranges::max_element(shortfalls, {}, &Shortfall::lacking_bytes);
  if (worst->lacking_bytes < 0) return explain_total(problem);

  const auto at = static_cast<std::size_t>(worst - shortfalls.begin());
  const LayerRange layers{cuts[at] + 1, cuts[at + 1]};
  const std::string& name = names[layers.first - 1];
  const double given = worst->type->capacity.memory_bytes;
  const auto others = std::ranges::count_if(
                          shortfalls, [](const Shortfall& one) { return one.lacking_bytes >= 0; }) -
                      1;
  return fmt::format(
      "a stage with {}{} needs at least {} of memory, but {} has {}{}; add memory, or profile a "
      "smaller batch or finer layers",
      to_string(layers), name.empty() ? "" : " (" + name + ")",
      format_bytes(given + worst->lacking_bytes),
      problem.types.size() > 1 ? worst->type->name + ", which comes nearest," : "a host",
      format_bytes(given),
      others > 0 ? ", which is also too little for " + counted(others, "other layer") : "");
}

}  // namespace shardprof
