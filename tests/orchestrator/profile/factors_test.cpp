#include "orchestrator/profile/factors.hpp"

#include <gmock/gmock.h>
#include <random>

namespace shardprof {
namespace {

/// The machine's speed changes by up to three times from round to round.
std::vector<Factor> found_for(const std::vector<double>& true_factors) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): runs must be alike
  const auto around_one = [&](double reach) {
    return 1 + reach * (static_cast<double>(random() % 201) / 100 - 1);
  };
  Rounds rounds(30);
  for (auto& [first, second] : rounds) {
    const double speed = around_one(0.5);
    for (const double factor : true_factors) {
      first.push_back(speed * around_one(0.05));
      second.push_back(speed * factor * around_one(0.05));
    }
  }
  return factors_between(rounds);
}

TEST(TrialFactors, AreEachLayersOwnWhateverTheDrift) {
  const std::vector<double> truth{1, 1.4, 0.6, 1.05};
  const std::vector<Factor> found = found_for(truth);
  for (std::size_t i = 0; i < truth.size(); ++i) EXPECT_NEAR(found.at(i).factor, truth[i], 0.03);
}

TEST(TrialFactors, LeaveOutMostOfTheNoise) {
  double off = 0;
  for (const Factor& one : found_for(std::vector<double>(50, 1))) off += std::abs(one.factor - 1);
  EXPECT_LT(off / 50, 0.005);
}

double waiting_for(const std::vector<LayerTimes>& at_once, std::size_t slack) {
  return waiting_factor(at_once, {{1, 2}, {3, 3}}, slack);
}

TEST(WaitingFactor, IsTheSlowerStagesExcessInEachRound) {
  EXPECT_NEAR(waiting_for({{6, 5, 9}, {4, 5, 11}, {6, 5, 9}, {4, 5, 11}}, 1), 1.1, 1e-9);
}

TEST(WaitingFactor, LeavesOutWhatAQueueEvensOut) {
  EXPECT_NEAR(waiting_for({{6, 5, 9}, {4, 5, 11}, {6, 5, 9}, {4, 5, 11}}, 2), 1, 1e-9);
}

TEST(WaitingFactor, CountsForTokensWhatAQueueEvensOutForPrompts) {
  const std::vector<LayerTimes> rounds{{6, 5, 9}, {4, 5, 11}, {6, 5, 9}, {4, 5, 11}};
  EXPECT_NEAR(waiting_for(rounds, slack_of(Workload::decode(4, 80), 0.5)), 1.1, 1e-9);
  EXPECT_NEAR(waiting_for(rounds, slack_of(Workload::prefill(64), 0.5)), 1, 1e-9);
  // A round of many passes has evened them out already.
  EXPECT_NEAR(waiting_for(rounds, slack_of(Workload::prefill(64), 10)), 1.1, 1e-9);
}

TEST(WaitingFactor, LeavesOutUnequalPartsAndDriftThatAllShare) {
  EXPECT_NEAR(waiting_for({{1, 1, 3}, {2, 2, 6}, {5, 5, 15}}, 1), 1, 1e-9);
}

TEST(WaitingFactor, LeavesOutASpellOfOtherWorkOnOneCore) {
  std::vector<LayerTimes> rounds(40, {1, 1, 2});
  std::fill_n(rounds.begin() + 10, 10, LayerTimes{1, 1, 6});
  EXPECT_NEAR(waiting_for(rounds, 1), 1, 1e-9);
}

TEST(SharingAfter, TakesASmallChangeOfSpeedForTheMachinesAndKeepsTheSharing) {
  for (const double at_once_s : {1.3, 1.5, 1.9}) {
    const Estimate sharing = sharing_after({1.5, 0}, at_once_s, {1.1, 1});
    EXPECT_DOUBLE_EQ(sharing.value, 1.5);
    EXPECT_DOUBLE_EQ(sharing.error, 0);
  }
  // The turns fell in a spell that slowed both ways to run.
  EXPECT_DOUBLE_EQ(sharing_after({1.5, 0}, 1.5, {1, 2}).value, 1.5);
  EXPECT_DOUBLE_EQ(sharing_after({1, 0}, 0.7, {1, 1}).value, 1);
}

TEST(SharingAfter, DoesNotHalveTheTimeAloneWhenTheCoresStopSharing) {
  const Estimate sharing = sharing_after({2, 0}, 1, {1, 1.1});
  EXPECT_DOUBLE_EQ(sharing.value, 1);
  EXPECT_DOUBLE_EQ(sharing.error, std::log(2) / 2);
  EXPECT_DOUBLE_EQ(sharing_after({1, 0}, 2.2, {1, 1.1}).value, 2);
}

const std::vector<double> steady(8, 1);

void expect_factors(const std::vector<Factor>& found, const std::vector<double>& truth) {
  ASSERT_EQ(found.size(), truth.size());
  for (std::size_t i = 0; i < truth.size(); ++i) EXPECT_NEAR(found[i].factor, truth[i], 1e-9);
}

TEST(OneStageTimes, HasTheRowsUsualoutliersWithoutAnyPasses) {
  const OneStageTimes alone({1, 3}, {1.1, 1.1, 2});
  expect_factors(alone.factors(), {1.1, 1.1});
  EXPECT_EQ(alone.factors()[0].error, 0);
}

TEST(OneStageTimes, TellsTheGainInAStageFromAChangeOfTheMachine) {
  OneStageTimes alone({1, 3}, steady);
  // The machine has become 20% slower, and in a stage the first layer takes half as long.
  alone.correct_rows(Rounds(16, {{1.2, 3.6}, {0.6, 3.6}}));
  EXPECT_NEAR(alone.change(), 1.1, 1e-9);
  expect_factors(alone.factors(), {0.55, 1.1});
  EXPECT_NEAR(alone.factors()[0].error, std::log(1.2) / 2, 1e-9);
}

TEST(OneStageTimes, ForgetsTheSwingsOfRowsThatPassesReplace) {
  OneStageTimes alone({4, 4}, {1, 2, 3});
  alone.replace_rows(std::vector<LayerTimes>(16, {1, 2}));
  expect_factors(alone.factors(), {0.25, 0.5});
  EXPECT_EQ(alone.factors()[1].samples_s, std::vector<double>(8, 2));
}

TEST(OneStageTimes, TakesItsSpeedFromPartsThatRanOnAndTheirSharingFromTheTurns) {
  OneStageTimes alone({1, 1}, steady);
  const std::vector<Factor> sharing =
      alone.add_parts(Rounds(16, {{1, 1}, {1.5, 1.5}}), std::vector<LayerTimes>(32, {1.65, 1.65}));
  expect_factors(sharing, {1.5, 1.5});
  expect_factors(alone.factors(), {1.1, 1.1});
}

}  // namespace
}  // namespace shardprof
