#include "orchestrator/pipeline/run_length.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

const std::vector<double> steady{1, 1.01, 0.99, 1, 1};
const std::vector<double> swinging{1, 1.3, 0.9, 1, 1.1};

/// How many are timed in all, if the plan and its rivals measure those samples.
int timed_with(const RunLength& length, const std::vector<std::vector<double>>& samples) {
  std::vector<Figures> measured;
  measured.reserve(samples.size());
  for (const std::vector<double>& own : samples) measured.push_back({.samples_s = {{"key", own}}});
  int timed = 0;
  for (int block = 0; !length.is_enough(block, measured); ++block) timed += length.size_of(block);
  return timed;
}

TEST(RunLength, IsFiveSecondsOnASteadyMachineAndTwentyOnOneThatSwings) {
  const RunLength length({}, {.bottleneck_s = 0.0625});
  EXPECT_EQ(timed_with(length, {steady}), 80);
  EXPECT_EQ(timed_with(length, {swinging}), 320);
  EXPECT_EQ(timed_with(length, {steady, swinging}), 320);
  EXPECT_EQ(timed_with(length, {{1, 1}}), 320);
}

TEST(RunLength, HasThreeBlocksForAMedianHoweverSlowTheStages) {
  const RunLength length({}, {.bottleneck_s = 3});
  EXPECT_EQ(length.size_of(0), 4);
  EXPECT_EQ(timed_with(length, {swinging}), 10);
}

TEST(RunLength, IsOneBlockWhereEachWouldLoadTheModel) {
  const RunLength length({.tokens = 9, .can_time_alone = false}, {.tokens = TokenCost{1, 0.125}});
  EXPECT_EQ(length.size_of(0), 3);
  EXPECT_EQ(timed_with(length, {swinging}), 3);
}

TEST(RunLength, IsWhatWasAskedForWhateverTheNoise) {
  EXPECT_EQ(timed_with(RunLength({.asked = 43}, {.bottleneck_s = 0.2}), {swinging}), 43);
}

TEST(RunLength, IsTheLeastForSlowStepsAndConversations) {
  EXPECT_EQ(timed_with(RunLength({}, {.step_s = 60}), {swinging}), 3);
  const Figures slow{.tokens = TokenCost{.ttft_s = 10, .tpot_s = 1}};
  EXPECT_EQ(timed_with(RunLength({.tokens = 32}, slow), {swinging}), 1);
}

TEST(RunLength, IsTheMostThatAreEverTimedForAPlanThatTakesNoTime) {
  EXPECT_EQ(timed_with(RunLength({}, {.bottleneck_s = 0}), {swinging}), 20'000);
}

}  // namespace
}  // namespace shardprof
