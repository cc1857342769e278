#include <gmock/gmock.h>
#include <random>

#include "orchestrator/plan/search/interleaved_search.hpp"

namespace shardprof {
namespace {

TEST(StepSimulator, EqualStagesLeaveTheTextbookBubble) {
  const std::vector<StageWork> stages(4, {.forward_s = 1, .backward_s = 2, .optimizer_s = 5});
  for (const Schedule schedule : {Schedule::gpipe, Schedule::one_f_one_b})
    EXPECT_EQ(StepSimulator(schedule, 8).run(stages, {}).end_s, (8 + 3) * 3 + 5);
}

TEST(StepActions, AStageGoesBackwardOnceItHoldsAllThatItMay) {
  std::vector<std::string> orders(3);
  for (const Action& action : step_actions({Schedule::one_f_one_b, 4, 3}, {})) {
    if (action.kind == Action::Kind::forward)
      orders[action.stage] += "F" + std::to_string(action.item);
    if (action.kind == Action::Kind::backward)
      orders[action.stage] += "B" + std::to_string(action.item);
  }
  EXPECT_THAT(orders,
              testing::ElementsAre("F0F1F2B0F3B1B2B3", "F0F1B0F2B1F3B2B3", "F0B0F1B1F2B2F3B3"));
}

TEST(StepSimulator, ASlowLinkCarriesOneMicrobatchAtATimeEachWay) {
  const std::vector<StageWork> stages{{1, 1, 0, 0, 10, 20}, {1, 1}};
  EXPECT_EQ(StepSimulator(Schedule::gpipe, 3).run(stages, {}).end_s, 4 + 3 * 10 + 3 * 20);
}

TEST(StepSimulator, TiedWeightsAndTheAllReduceComeBeforeTheOptimiser) {
  const std::vector<StageWork> stages{{1, 1, 0.5, 1}, {1, 1, 0.25, 7}};
  StepSimulator simulator(Schedule::gpipe, 1);
  const Simulation step = simulator.run(stages, {{{0, 1}, 10}});
  std::vector<double> starts_s;
  for (std::size_t i = 0; i < step.actions.size(); ++i) {
    if (simulator.actions()[i].kind == Action::Kind::optimizer)
      starts_s.push_back(step.actions[i].start_s);
  }
  EXPECT_THAT(starts_s, testing::ElementsAre(14.5, 14.25));
  EXPECT_EQ(step.end_s, 21.25);
  EXPECT_EQ(simulator.run(stages, {}).end_s, 10.25);
}

Problem random_training(unsigned seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int most) { return static_cast<int>(random() % (most + 1)); };
  const int layers = 2 + up_to(5);
  Problem problem{.buffers = {up_to(1), up_to(1)}};
  problem.step = {seed % 2 == 0 ? Schedule::gpipe : Schedule::one_f_one_b, 1 + up_to(7),
                  1 + (seed % 5 == 0 ? 1 : 0)};
  for (int cut = 0; cut <= layers; ++cut) {
    problem.cut_bytes.push_back(up_to(4));
    problem.gradient_bytes.push_back(cut % layers == 0 ? 0 : up_to(4));
  }
  std::vector<LayerCost> model(layers);
  TiedWeights tied{.gradient_bytes = 4};
  for (int layer = 1; layer <= layers; ++layer) {
    LayerCost& cost = model[layer - 1];
    cost.weights_bytes = 4 + up_to(4);
    cost.training = {.forward_share = (1 + up_to(3)) / 8.0,
                     .optimizer_share = up_to(8) / 4.0,
                     .gradient_bytes = cost.weights_bytes,
                     .saved_bytes = 1.0 + up_to(12),
                     .recomputed_bytes = 1};
    cost.peak_bytes = cost.training.saved_bytes + up_to(2);
    if (seed % 4 == 0 && (up_to(1) == 0 || layer == layers)) problem.ends.push_back(layer);
    if (up_to(2) > 0) continue;
    cost.shared_weights = cost.training.shared_gradients = {{"tied", 4}};
    tied.layers.push_back(layer);
  }
  if (!tied.layers.empty()) problem.tied = {tied};
  for (int hosts = 0; hosts < 4;) {
    HostType type{.capacity = {.memory_bytes = 40.0 + up_to(16 * layers),
                               .bytes_per_s = 1.0 * (1 << up_to(6)),
                               .latency_s = up_to(2) / 8.0,
                               .layers = model}};
    for (LayerCost& cost : type.capacity.layers) cost.time_s = (1 + up_to(11)) / 4.0;
    if (hosts > 0 && up_to(4) == 0) type.capacity = problem.types[0].capacity;
    for (int left = 1 + up_to(1); left > 0; --left) type.hosts.push_back(std::to_string(hosts++));
    problem.types.push_back(type);
  }
  if (seed % 7 == 0) problem.most_stages = 1 + up_to(2);
  return problem;
}

/// The step's time, and then its hosts.
using StepRank = std::pair<double, std::size_t>;

/// Tries every order of hosts, every cut, and every choice of stages that recompute.
void try_every_step(Problem& problem, Stages& stages, StepRank& best) {
  const int done = stages.empty() ? 0 : stages.back().layers.last;
  if (done == problem.layers()) {
    for (unsigned mask = 0; mask < 1U << stages.size(); ++mask) {
      std::set<int>& recomputing = problem.step->recomputing.emplace();
      for (int i = 0; i < std::ssize(stages); ++i) {
        if ((mask >> i & 1U) != 0) recomputing.insert(i);
      }
      const PipelineCost cost = cost_of(problem, stages);
      if (cost.fits) best = std::min(best, {std::round(*cost.step_s * 1e6), stages.size()});
    }
    return;
  }
  const bool needs_one_each = problem.step->schedule == Schedule::one_f_one_b;
  if (std::ssize(stages) == problem.most_stages ||
      (needs_one_each && std::ssize(stages) == problem.step->microbatches)) {
    return;
  }
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    if (std::ranges::count(stages, type, &Stage::type) == std::ssize(problem.types[type].hosts))
      continue;
    for (const int end : problem.cuts()) {
      if (end <= done) continue;
      stages.push_back({type, "", {done + 1, end}});
      try_every_step(problem, stages, best);
      stages.pop_back();
    }
  }
}

StepRank best_by_brute_force(Problem problem) {
  StepRank best{unlimited, 0};
  Stages stages;
  try_every_step(problem, stages, best);
  return best;
}

/// Its layers slow each other down by factors that need not grow with the stages.
Problem random_training_on_one_machine(unsigned seed) {
  Problem problem = random_training(seed);
  problem.is_one_machine = true;
  problem.step->replicas = 1;
  std::mt19937 random(seed);
  const auto factor = [&](unsigned tenths) {
    return 0.9 + static_cast<double>(random() % tenths) / 10;
  };
  for (HostType& type : problem.types) {
    for (LayerCost& layer : type.capacity.layers)
      layer.sharing = {
          {1, 1}, {2, factor(seed % 3 == 0 ? 3 : 9)}, {4, factor(seed % 3 == 0 ? 5 : 25)}};
    if (seed % 6 == 1) type.capacity.ranges[{1, 2}].time_s = factor(30);
  }
  return problem;
}

TEST(StepSearch, AgreesWithBruteForceOnOneMachine) {
  int longer = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_training_on_one_machine(seed);
    const StepRank best = best_by_brute_force(problem);
    const Plan plan = find_shortest_step(problem);
    EXPECT_FALSE(plan.bound_s);
    ASSERT_EQ(plan.stages.empty(), best.first == unlimited);
    if (plan.stages.empty()) continue;
    const PipelineCost cost = cost_of(problem, plan.stages);
    EXPECT_TRUE(cost.fits);
    EXPECT_EQ(StepRank(std::round(*cost.step_s * 1e6), plan.stages.size()), best);
    longer += plan.stages.size() > 2 ? 1 : 0;

    const Plan hasty = find_shortest_step(problem, {.effort = 0});
    const double hasty_s = cost_of(problem, hasty.stages).step_s.value();
    EXPECT_LE(hasty.bound_s.value_or(hasty_s), *cost.step_s * (1 + 1e-9));
  }
  EXPECT_GT(longer, 50);
}

TEST(StepSearch, MoreStagesOnOneMachineNeverTakeLongerThoughTheEffortRunsOut) {
  for (unsigned seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Problem problem = random_training_on_one_machine(seed);
    double before_s = unlimited;
    for (problem.most_stages = 1; problem.most_stages <= 4; ++problem.most_stages) {
      const Stages stages = find_shortest_step(problem, {.effort = 500}).stages;
      const double step_s = stages.empty() ? unlimited : cost_of(problem, stages).step_s.value();
      EXPECT_LE(step_s, std::exchange(before_s, step_s));
    }
  }
}

TEST(StepSearch, AgreesWithBruteForce) {
  int without_plan = 0;
  int recomputing = 0;
  int longer = 0;
  for (unsigned seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_training(seed);
    const StepRank best = best_by_brute_force(problem);
    const Plan plan = find_shortest_step(problem);
    EXPECT_FALSE(plan.bound_s);
    ASSERT_EQ(plan.stages.empty(), best.first == unlimited);
    without_plan += plan.stages.empty() ? 1 : 0;
    if (plan.stages.empty()) continue;
    const PipelineCost cost = cost_of(problem, plan.stages);
    EXPECT_TRUE(cost.fits);
    EXPECT_EQ(StepRank(std::round(*cost.step_s * 1e6), plan.stages.size()), best);
    std::set<std::string> hosts;
    for (const Stage& stage : plan.stages) EXPECT_TRUE(hosts.insert(stage.host).second);
    recomputing += recomputing_stages(problem, plan.stages).empty() ? 0 : 1;
    longer += plan.stages.size() > 2 ? 1 : 0;

    const Plan hasty = find_shortest_step(problem, {.effort = 0});
    const double hasty_s = cost_of(problem, hasty.stages).step_s.value();
    EXPECT_LE(hasty.bound_s.value_or(hasty_s), *cost.step_s * (1 + 1e-9));
  }
  EXPECT_GT(without_plan, 5);
  EXPECT_GT(recomputing, 50);
  EXPECT_GT(longer, 100);
}

/// Tries every pair of hosts, and every cut into four stages.
double best_interleaved_s(const Problem& problem) {
  double best_s = unlimited;
  const int layers = problem.layers();
  for (std::size_t pair = 0; pair < problem.types.size() * problem.types.size(); ++pair) {
    const std::array types{pair / problem.types.size(), pair % problem.types.size()};
    if (types[0] == types[1] && problem.types[types[0]].hosts.size() < 2) continue;
    for (unsigned ends = 1U << (layers - 1); ends < 1U << layers; ++ends) {
      Stages stages;
      for (int first = 1, last = 1; last <= layers; ++last) {
        if ((ends >> (last - 1) & 1U) == 0) continue;
        stages.push_back({types[stages.size() % 2], "", {std::exchange(first, last + 1), last}});
      }
      if (stages.size() != 4) continue;
      const PipelineCost cost = cost_of(problem, stages);
      if (cost.fits) best_s = std::min(best_s, *cost.step_s);
    }
  }
  return best_s;
}

TEST(InterleavedSearch, AgreesWithBruteForceAndBoundsItWhenHasty) {
  int planned = 0;
  for (unsigned seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Problem problem = seed % 2 == 0 ? random_training(seed) : random_training_on_one_machine(seed);
    problem.step = {.schedule = Schedule::interleaved, .microbatches = 4, .stages_per_host = 2};
    problem.ends.clear();
    problem.most_stages = 4;
    const double best_s = best_interleaved_s(problem);
    const Plan plan = find_interleaved_step(problem);
    EXPECT_FALSE(plan.bound_s);
    ASSERT_EQ(plan.stages.empty(), best_s == unlimited);
    if (plan.stages.empty()) continue;
    ++planned;
    EXPECT_DOUBLE_EQ(*cost_of(problem, plan.stages).step_s, best_s);
    EXPECT_LE(find_interleaved_step(problem, {.effort = 0}).bound_s.value(), best_s);
  }
  EXPECT_GT(planned, 100);
}

}  // namespace
}  // namespace shardprof
