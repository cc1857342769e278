#include "orchestrator/plan/search/planner.hpp"

#include <gmock/gmock.h>
#include <random>
#include <set>

#include "orchestrator/plan/search/step_search.hpp"
#include "orchestrator/plan/search/timing_search.hpp"
#include "orchestrator/plan/workloads/token_search.hpp"

namespace shardprof {
namespace {

/// Bottleneck, hosts and latency, in the order in which they decide.
using Rank = std::tuple<double, std::size_t, double>;
constexpr Rank no_plan{unlimited, 0, 0};

void add_ranges(Problem& problem, std::mt19937& random) {
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  for (int left = 4; left > 0; --left) {
    const int first = 1 + up_to(problem.layers() - 2);
    Capacity& host = problem.types[random() % problem.types.size()].capacity;
    host.ranges[{first, first + 1 + up_to(problem.layers() - first - 1)}].time_s = up_to(16) / 4.0;
  }
}

/// Every figure is a multiple of 1/16, so that sums are exact and ties are common.
Problem random_problem(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  const int layers = 1 + up_to(7);
  Problem problem{.buffers = {up_to(2), up_to(2), up_to(1), up_to(1)}};
  for (int cut = 0; cut <= layers; ++cut) problem.cut_bytes.push_back(up_to(4));
  std::vector<LayerCost> model;
  for (int layer = 0; layer < layers; ++layer) {
    LayerCost& cost = model.emplace_back();
    cost.weights_bytes = 4 + up_to(12);
    cost.peak_bytes = up_to(4);
    cost.input_bytes = problem.cut_bytes[layer];
    if (up_to(3) == 0) cost.shared_weights = {{"tied", 4}};
    if (seed % 4 == 0 && (up_to(1) == 0 || layer + 1 == layers)) problem.ends.push_back(layer + 1);
  }
  for (int hosts = 0; hosts < 4;) {
    HostType type{.capacity = {.memory_bytes = 20.0 + up_to(6 * layers),
                               .bytes_per_s = 1.0 * ((1 << up_to(5)) >> 1),
                               .latency_s = up_to(2) / 4.0,
                               .runtime_bytes = 1.0 * up_to(3),
                               .layers = model}};
    for (LayerCost& cost : type.capacity.layers) {
      cost.time_s = up_to(8) / 4.0;
      cost.copy_in_s = seed % 3 == 0 ? up_to(4) / 4.0 : 0;
      cost.copy_out_s = seed % 3 == 0 ? up_to(4) / 4.0 : 0;
      if (seed % 6 == 0 && up_to(4) > 0) cost.queued = {up_to(8) / 8.0, up_to(8) / 4.0};
    }
    if (hosts > 0 && up_to(5) == 0) type.capacity = problem.types[0].capacity;
    for (int left = 1 + up_to(1); left > 0; --left) type.hosts.push_back(std::to_string(hosts++));
    problem.types.push_back(type);
  }
  if (seed % 5 == 0) problem.most_stages = 1 + up_to(2);
  if (seed % 7 == 3 && layers > 1) add_ranges(problem, random);
  return problem;
}

/// The cost model once more, with nothing of the planner's.
bool fits(const Problem& problem, const Stage& stage) {
  const Capacity& host = problem.types[stage.type].capacity;
  const auto [first, last] = stage.layers;
  const Buffers& copies = problem.buffers;
  double bytes = host.runtime_bytes;
  const auto& slots = problem.slot_bytes.empty() ? problem.cut_bytes : problem.slot_bytes;
  bytes += slots[first - 1] * (first == 1 ? copies.in_of_first : copies.in);
  bytes += slots[last] * (last == problem.layers() ? copies.out_of_last : copies.out);
  double pass = 0;
  int tied = 0;
  for (int layer = first; layer <= last; ++layer) {
    const LayerCost& cost = host.layers[layer - 1];
    bytes += static_cast<double>(cost.weights_bytes) + cost.cache_bytes;
    if (!cost.shared_weights.empty() && tied++ > 0) bytes -= 4;
    pass = std::max(pass, cost.peak_bytes + (layer > first ? cost.input_bytes : 0));
  }
  return bytes + pass < host.memory_bytes;
}

/// The host launches some layers, one runs as if alone, and the device gets through the rest. A
/// layer that is not queued waits for all before it.
double layers_s(const Capacity& host, int first, int last) {
  double longest = 0;
  for (int alone = first; alone <= last; ++alone) {
    double seconds = 0;
    for (int layer = first; layer <= last; ++layer) {
      const LayerCost& cost = host.layers[layer - 1];
      if (!cost.queued) {
        return layers_s(host, first, layer - 1) + cost.time_s + layers_s(host, layer + 1, last);
      }
      const double part = layer < alone ? cost.queued->launch_s : cost.queued->device_s;
      seconds += layer == alone ? cost.time_s : std::min(part, cost.time_s);
    }
    longest = std::max(longest, seconds);
  }
  return longest;
}

Rank rank_of(const Problem& problem, const Stages& stages) {
  double bottleneck = stages.empty() ? unlimited : 0;
  double latency = 0;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const Capacity& host = problem.types[stages[i].type].capacity;
    const auto [first, last] = stages[i].layers;
    const auto measured = host.ranges.find(stages[i].layers);
    const double compute =
        host.layers[first - 1].copy_in_s + host.layers[last - 1].copy_out_s +
        (measured == host.ranges.end() ? layers_s(host, first, last) : measured->second.time_s);
    double transfer = 0;
    for (std::size_t end = i; end <= i + 1 && i + 1 < stages.size(); ++end) {
      const Capacity& link = problem.types[stages[end].type].capacity;
      if (link.bytes_per_s == 0) return no_plan;
      transfer = std::max(transfer, link.latency_s + problem.cut_bytes[last] / link.bytes_per_s);
    }
    bottleneck = std::max({bottleneck, compute, transfer});
    latency += compute + transfer;
  }
  return {bottleneck, stages.size(), latency};
}

bool may_end_at(const Problem& problem, int layer) {
  return problem.ends.empty() || std::ranges::count(problem.ends, layer) > 0;
}

using Ranking = std::function<Rank(const Stages&)>;

Rank brute_force(const Problem& problem, Stages& stages, const Ranking& rank) {
  const int first = stages.empty() ? 1 : stages.back().layers.last + 1;
  if (first > problem.layers()) return rank(stages);
  Rank best = no_plan;
  if (std::ssize(stages) == problem.most_stages) return best;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    if (std::ranges::count(stages, type, &Stage::type) == std::ssize(problem.types[type].hosts)) {
      continue;
    }
    for (int last = first; last <= problem.layers(); ++last) {
      stages.push_back({type, "", {first, last}});
      if (may_end_at(problem, last) && fits(problem, stages.back())) {
        best = std::min(best, brute_force(problem, stages, rank));
      }
      stages.pop_back();
    }
  }
  return best;
}

Rank brute_force(const Problem& problem) {
  Stages stages;
  return brute_force(problem, stages, [&](const Stages& all) { return rank_of(problem, all); });
}

void expect_valid(const Problem& problem, const Stages& stages) {
  std::set<std::string> hosts;
  int next = 1;
  for (const Stage& stage : stages) {
    EXPECT_EQ(std::exchange(next, stage.layers.last + 1), stage.layers.first);
    EXPECT_TRUE(stage.layers.size() > 0 && may_end_at(problem, stage.layers.last));
    EXPECT_TRUE(fits(problem, stage));
    EXPECT_THAT(problem.types[stage.type].hosts, testing::Contains(stage.host));
    EXPECT_TRUE(hosts.insert(stage.host).second);
  }
  EXPECT_EQ(next, problem.layers() + 1);
  EXPECT_LE(std::ssize(stages), problem.most_stages);
}

TEST(Planner, EqualsBruteForceOnRandomClustersWithTightMemory) {
  int without_plan = 0;
  int held_back_by_memory = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    SCOPED_TRACE(seed);
    Problem problem = random_problem(seed);
    const Plan plan = find_plan(problem);
    const Rank best = brute_force(problem);
    EXPECT_FALSE(plan.bound_s);
    ASSERT_EQ(rank_of(problem, plan.stages), best);
    EXPECT_EQ(fits_with(problem, 0), best != no_plan);
    if (plan.stages.empty()) {
      ++without_plan;
      continue;
    }
    expect_valid(problem, plan.stages);
    const PipelineCost cost = cost_of(problem, plan.stages);
    EXPECT_EQ(Rank(cost.bottleneck_s(), plan.stages.size(), cost.latency_s), best);
    for (HostType& type : problem.types) type.capacity.memory_bytes = unlimited;
    held_back_by_memory += rank_of(problem, find_plan(problem).stages) < best ? 1 : 0;
  }
  EXPECT_GT(without_plan, 50);
  EXPECT_GT(held_back_by_memory, 200);
}

TEST(Planner, TheBoundedSearchBracketsTheBestPlan) {
  int bounds_that_are_met = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(seed);
    const Plan plan = find_plan(problem, /*largest_exact=*/0);
    const double best = std::get<0>(brute_force(problem));
    EXPECT_LE(plan.bound_s.value(), best);
    // Its beam holds every choice of so few hosts.
    EXPECT_EQ(std::get<0>(rank_of(problem, plan.stages)), best);
    if (!plan.stages.empty()) expect_valid(problem, plan.stages);
    bounds_that_are_met += plan.bound_s == best ? 1 : 0;
  }
  EXPECT_GT(bounds_that_are_met, 240);
}

Problem equal_hosts(const std::vector<double>& times_s, int hosts) {
  Problem problem{.types = {{}}, .cut_bytes = std::vector<double>(times_s.size() + 1)};
  for (int i = 0; i < hosts; ++i) problem.types[0].hosts.push_back(std::to_string(i));
  for (const double time_s : times_s) problem.types[0].capacity.layers.push_back({time_s});
  return problem;
}

std::vector<int> sizes_of(const Plan& plan) {
  std::vector<int> sizes;
  sizes.reserve(plan.stages.size());
  for (const Stage& stage : plan.stages) sizes.push_back(stage.layers.size());
  return sizes;
}

TEST(Planner, RoundingDoesNotBreakATie) {
  // In floating point 0.1 + 0.2 is more than 0.3, which a third host would seem to cure.
  EXPECT_THAT(sizes_of(find_plan(equal_hosts({0.1, 0.2, 0.3}, 3))), testing::ElementsAre(2, 1));
}

TEST(Planner, StagesBesideTheBottleneckAreEvenedOut) {
  EXPECT_THAT(sizes_of(find_plan(equal_hosts({5, 1, 1, 1, 1, 1, 1}, 3))),
              testing::ElementsAre(1, 3, 3));
}

TEST(Planner, EqualHostsDeclaredOneByOneAreStillSearchedExactly) {
  Problem problem = equal_hosts(std::vector<double>(80, 1), 1);
  problem.types.resize(40, problem.types[0]);
  const Plan plan = find_plan(problem);
  EXPECT_FALSE(plan.bound_s);
  EXPECT_EQ(sizes_of(plan), std::vector<int>(40, 2));
}

// Generation

/// Its layers are measured at every batch and prompt that is planned for.
Problem random_decoder(unsigned seed, const Generation& generation) {
  Problem problem = random_problem(seed);
  problem.token_bytes = problem.cut_bytes;
  std::mt19937 random(seed);
  for (HostType& type : problem.types) {
    type.capacity.memory_bytes += 30;
    type.capacity.bytes_per_s *= 4;
    for (LayerCost& layer : type.capacity.layers) {
      layer.curves.kv_bytes_per_token = seed % 2;
      const auto add = [&](const Workload& workload, double more_s) {
        layer.curves.points.emplace_back(
            workload, PassCost{layer.time_s + more_s, layer.copy_in_s, layer.copy_out_s,
                               layer.queued, layer.peak_bytes});
      };
      const double per_user_s = static_cast<double>(random() % 5) / 4;
      for (int batch = 1; batch <= generation.users; ++batch) {
        add(Workload::decode(batch, generation.typical_context()), batch * per_user_s);
      }
      add(Workload::prefill(generation.prompt), static_cast<double>(random() % 16) / 4);
    }
    for (auto& [layers, range] : type.capacity.ranges) {
      range.curves = type.capacity.layers[layers.first - 1].curves;
      for (auto& [workload, pass] : range.curves.points) pass.time_s += range.time_s;
    }
  }
  return problem;
}

/// What each stage and each link takes for one pass, the link back to the first stage last.
std::vector<double> steps_of(const Problem& problem, const Stages& stages) {
  std::vector<double> steps;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    steps.push_back(std::get<0>(rank_of(problem, {stages[i]})));
    const bool returns = i + 1 == stages.size();
    const double bytes =
        returns ? problem.return_bytes.value() : problem.cut_bytes[stages[i].layers.last];
    for (const std::size_t end : {i, (i + 1) % stages.size()}) {
      const Capacity& link = problem.types[stages[end].type].capacity;
      steps.push_back(stages.size() == 1      ? 0
                      : link.bytes_per_s == 0 ? unlimited
                                              : link.latency_s + bytes / link.bytes_per_s);
    }
  }
  return steps;
}

/// The latency of the first of these batches, and what all take of the busiest stage or link.
std::pair<double, double> way_round(const std::vector<Problem>& batches, const Stages& stages) {
  std::vector<double> busy(3 * stages.size() - 2);
  for (const Problem& batch : batches) {
    const std::vector<double> steps = steps_of(batch, stages);
    for (std::size_t i = 0; i < busy.size(); ++i) busy[i] += steps[i];
  }
  const std::vector<double> steps = steps_of(batches[0], stages);
  double latency = 0;
  for (std::size_t i = 0; i < steps.size(); i += 3)
    latency += steps[i] + std::max(steps[i + 1], steps[i + 2]);
  return {latency, std::ranges::max(busy)};
}

TEST(TokenPlans, AreThoseOfBruteForceByEitherObjectiveAndWithinALimit) {
  int several_stages = 0;
  int changed_by_limit = 0;
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const Generation generation{2, 1, 3, 1 + static_cast<int>(seed % 5)};
    const int groups = 1 + static_cast<int>(seed / 5) % generation.users;
    const Problem problem = random_decoder(seed, generation);
    const Serving serving(problem, generation, groups);
    std::vector<Problem> batches;
    for (const int users : serving.group_sizes())
      batches.push_back(problem_at(problem, Workload::decode(users, 3)));
    const bool is_latency = seed % 7 < 2;
    const auto ttft_s = [&](const Stages& stages) {
      const auto [latency, busiest] = way_round({serving.prefill()}, stages);
      return latency == unlimited ? latency : latency + (generation.users - 1) * busiest;
    };
    const auto rank = [&](double limit_s, const Stages& stages) {
      if (stages.empty()) return no_plan;
      const auto [latency, busiest] = way_round(batches, stages);
      if (latency == unlimited || ttft_s(stages) > limit_s) return no_plan;
      return Rank{is_latency ? latency : std::max(latency, busiest), stages.size(), latency};
    };
    Timing objective = serving.time_per_token();
    if (is_latency) objective.combine = [](double latency, double /*round*/) { return latency; };

    double limit_s = unlimited;
    for (int attempt = 0; attempt < 2; ++attempt) {
      const Plan plan = find_quickest_plan(serving.step(), objective,
                                           TimeLimit{serving.time_to_first_token(), limit_s});
      Stages none;
      const Rank best = brute_force(serving.step(), none, std::bind_front(rank, limit_s));
      ASSERT_EQ(rank(limit_s, plan.stages), best);
      EXPECT_FALSE(plan.bound_s);
      if (plan.stages.empty()) break;
      expect_valid(serving.step(), plan.stages);
      EXPECT_EQ(objective.seconds(plan.stages), std::get<0>(best));
      EXPECT_EQ(serving.time_to_first_token().seconds(plan.stages), ttft_s(plan.stages));
      several_stages += plan.stages.size() > 1 ? 1 : 0;
      changed_by_limit += attempt;
      limit_s = ttft_s(plan.stages) - 1.0 / 1024;
    }

    const Plan rough =
        find_quickest_plan(serving.step(), objective, {}, unlimited, /*largest_exact=*/20'000);
    Stages none;
    const double best_s =
        std::get<0>(brute_force(serving.step(), none, std::bind_front(rank, unlimited)));
    EXPECT_EQ(rough.stages.empty(), best_s == unlimited);
    EXPECT_LE(rough.bound_s.value_or(0), best_s);
  }
  EXPECT_GT(several_stages, 100);
  EXPECT_GT(changed_by_limit, 20);
}

TEST(TokenPlans, AreThoseOfBruteForceOverAllGroupsUnderALimitOnTheLoadedTime) {
  int changed_by_limit = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Generation generation{2, 1, 3, 2 + static_cast<int>(seed % 3)};
    const Problem problem = random_decoder(seed, generation);
    const auto most = std::min<std::size_t>(problem.usable_hosts(), problem.cuts().size() - 1);
    Limits limits;
    for (int attempt = 0; attempt < 2; ++attempt) {
      double best_s = unlimited;
      for (int groups = 1; groups <= most_groups(generation, most); ++groups) {
        const Serving serving(problem, generation, groups);
        std::vector<Problem> batches;
        for (const int users : serving.group_sizes())
          batches.push_back(problem_at(problem, Workload::decode(users, 3)));
        Stages none;
        const Rank best = brute_force(serving.step(), none, [&](const Stages& stages) {
          const auto [latency, busiest] = way_round(batches, stages);
          const double token_s = std::max(latency, busiest);
          const double loaded_s =
              token_s + (generation.users - 1) * way_round({serving.prefill()}, stages).second;
          return loaded_s <= limits.tpot_s.value_or(unlimited) ? Rank{token_s, 0, 0} : no_plan;
        });
        best_s = std::min(best_s, std::get<0>(best));
      }
      const auto [plan, groups] = plan_tokens(problem, generation, Objective::throughput, limits);
      ASSERT_EQ(plan.stages.empty(), best_s == unlimited);
      if (plan.stages.empty()) break;
      EXPECT_FALSE(plan.bound_s);
      EXPECT_EQ(token_cost(problem, generation, groups, plan.stages).tpot_s, best_s);
      changed_by_limit += attempt;
      limits.tpot_s = loaded_tpot_s(problem, generation, groups, plan.stages) - 1.0 / 1024;
    }
  }
  EXPECT_GT(changed_by_limit, 5);
}

TEST(TokenPlans, TheFirstTokenComesWhenTheSimulatorHasTakenEveryPromptThrough) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    const Generation generation{2, 1, 3, 1 + static_cast<int>(seed % 5)};
    Problem problem = random_decoder(seed, generation);
    const Serving serving(problem, generation, 1);
    const Stages stages = find_plan(serving.step()).stages;
    if (stages.empty()) continue;
    const PipelineCost cost = cost_of(serving.prefill(), stages);
    const std::vector<Action> actions =
        pass_actions(generation.users, static_cast<int>(stages.size()));
    std::vector<double> seconds(actions.size());
    std::ranges::transform(actions, seconds.begin(), [&](const Action& action) {
      const StageCost& stage = cost.stages[action.stage];
      return action.kind == Action::Kind::forward ? stage.compute_s : stage.transfer_s;
    });
    EXPECT_EQ(serving.time_to_first_token().seconds(stages), simulate(actions, seconds).end_s)
        << seed;
  }
}

/// Every host has a speed, a memory and a link of its own, and its layers differ a little.
Problem unequal_hosts(unsigned seed, int hosts, int layers) {
  std::mt19937 random(seed);
  const auto between = [&](double low, double high) {
    return low + (high - low) * static_cast<double>(random() % 1000) / 1000;
  };
  Problem problem{.cut_bytes = std::vector<double>(layers + 1, 1000)};
  problem.token_bytes = problem.cut_bytes;
  for (int host = 0; host < hosts; ++host) {
    HostType& type = problem.types.emplace_back("", std::vector{std::to_string(host)});
    type.capacity = {between(2.5, 7) * 1e6, between(1, 10) * 1e6, between(0, 1e-3)};
    const double slowness = between(1, 3);
    for (int layer = 1; layer <= layers; ++layer) {
      const double time_s = 1e-3 * slowness * between(0.9, 1.1) * (layer == layers ? 3 : 1);
      LayerCost& cost = type.capacity.layers.emplace_back(time_s);
      cost.weights_bytes = 1'000'000;
      cost.curves.points = {{Workload::decode(1, 3), {time_s}},
                            {Workload::decode(8, 3), {4 * time_s}},
                            {Workload::prefill(2), {2 * time_s}}};
    }
  }
  return problem;
}

/// Gives the time of a problem's plan, and its bound if it is not exact.
using Planner =
    std::function<std::pair<double, std::optional<double>>(const Problem&, unsigned seed)>;

/// Clusters of 5 and of 18 unequal hosts get more memory, bandwidth and hosts, in turn.
/// Unless the search `is_monotone`, only its exact plans and its bounds are held to that.
void expect_no_worse_with_more_resources(unsigned seeds, bool is_monotone, const Planner& plan) {
  unsigned improved = 0;
  unsigned inexact = 0;
  for (unsigned seed = 0; seed < seeds; ++seed) {
    SCOPED_TRACE(seed);
    const Problem all = unequal_hosts(seed, seed % 2 == 0 ? 10 : 36, seed % 2 == 0 ? 12 : 48);
    Problem problem = all;
    problem.types.resize(all.types.size() / 2);
    double before_s = unlimited;
    for (std::size_t change = 0; change < 12; ++change) {
      const auto [seconds, bound_s] = plan(problem, seed);
      EXPECT_LE(is_monotone ? seconds : bound_s.value_or(seconds), before_s * (1 + 1e-9)) << change;
      EXPECT_LE(bound_s.value_or(0), seconds * (1 + 1e-9));
      improved += seconds < std::exchange(before_s, seconds) ? 1 : 0;
      inexact += bound_s ? 1 : 0;
      Capacity& host = problem.types[(seed + 5 * change) % problem.types.size()].capacity;
      if (change % 3 == 0) host.memory_bytes *= 2;
      if (change % 3 == 1) host.bytes_per_s *= 2;
      for (int more = 0; change % 3 == 2 && more < 3 && problem.types.size() < all.types.size();
           ++more)
        problem.types.push_back(all.types[problem.types.size()]);
    }
  }
  EXPECT_GT(improved, 2 * seeds);
  EXPECT_GT(inexact, 4 * seeds);
}

TEST(TokenPlans, AreNeverMadeWorseByMoreHostsMemoryOrBandwidth) {
  expect_no_worse_with_more_resources(12, true, [](const Problem& problem, unsigned seed) {
    const Generation generation{2, 1, 3, 4 + 4 * static_cast<int>(seed)};
    const auto [plan, groups] = plan_tokens(problem, generation, Objective::throughput, {});
    return std::pair(plan.stages.empty()
                         ? unlimited
                         : token_cost(problem, generation, groups, plan.stages).tpot_s,
                     plan.bound_s);
  });
}

TEST(ForwardPlans, AreNeverMadeWorseByMoreHostsMemoryOrBandwidth) {
  expect_no_worse_with_more_resources(4, true, [](const Problem& problem, unsigned /*seed*/) {
    const Plan plan = find_plan(problem);
    return std::pair(plan.stages.empty() ? unlimited : cost_of(problem, plan.stages).bottleneck_s(),
                     plan.bound_s);
  });
}

TEST(StepPlans, AreNeitherExactNorBoundedAboveAPlanWithFewerResources) {
  expect_no_worse_with_more_resources(4, false, [](Problem problem, unsigned /*seed*/) {
    problem.step = {.microbatches = 32};
    problem.gradient_bytes = problem.cut_bytes;
    for (HostType& type : problem.types) {
      for (LayerCost& layer : type.capacity.layers) layer.training.forward_share = 0.3;
    }
    const Plan plan = find_shortest_step(problem, {.effort = 3e6});
    return std::pair(plan.stages.empty() ? unlimited : *cost_of(problem, plan.stages).step_s,
                     plan.bound_s);
  });
}

TEST(LatencyLimit, GivesTheLeastBottleneckOfBruteForce) {
  int changed = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    const Problem problem = random_problem(seed);
    const double limit_s = std::get<2>(brute_force(problem)) - 1.0 / 1024;
    const auto rank = [&](const Stages& stages) {
      const Rank own = stages.empty() ? no_plan : rank_of(problem, stages);
      return std::get<2>(own) <= limit_s ? own : no_plan;
    };
    const TimeLimit limit{latency_of(problem), limit_s};
    const Stages found = find_quickest_plan(problem, bottleneck_of(problem), limit).stages;
    Stages none;
    ASSERT_EQ(rank(found), brute_force(problem, none, rank)) << seed;
    changed += found.empty() ? 0 : 1;
  }
  EXPECT_GT(changed, 30);
}

}  // namespace
}  // namespace shardprof
