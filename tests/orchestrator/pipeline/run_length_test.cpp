#include "orchestrator/pipeline/run_length.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

const std::vector<double> steady{1, 1.01, 0.99, 1, 1};
const std::vector<double> swinging{1, 1.3, 0.9, 1, 1.1};

RunUnit microbatch(double seconds) { return {seconds, 10, 20'000, true}; }

/// How many are timed in all, if the plan and its baselines measure those samples.
int timed_with(const RunLength& length, const std::vector<std::vector<double>>& samples) {
  std::vector<Figures> measured;
  measured.reserve(samples.size());
  for (const std::vector<double>& own : samples)
    measured.push_back(Figures{{"samples", {{"key", own}}}});
  int timed = 0;
  for (int round = 0; !length.is_enough(round, measured); ++round) timed += length.size_of(round);
  return timed;
}

TEST(RunLength, IsFiveSecondsOnASteadyMachineAndTwentyOnOneThatSwings) {
  const RunLength length({}, microbatch(0.0625));
  EXPECT_EQ(timed_with(length, {steady}), 80);
  EXPECT_EQ(timed_with(length, {swinging}), 320);
  EXPECT_EQ(timed_with(length, {steady, swinging}), 320);
  EXPECT_EQ(timed_with(length, {{1, 1}}), 320);
}

TEST(RunLength, HasThreeRoundsForAMedianHoweverSlowTheStages) {
  const RunLength length({}, microbatch(3));
  EXPECT_EQ(length.size_of(0), 4);
  EXPECT_EQ(timed_with(length, {swinging}), 10);
}

TEST(RunLength, IsOneRoundWhereEachWouldLoadTheModel) {
  const RunLength length({.keeps_stages = false}, {2, 3, 20});
  EXPECT_EQ(length.size_of(0), 3);
  EXPECT_EQ(timed_with(length, {swinging}), 3);
}

TEST(RunLength, IsWhatWasAskedForWhateverTheNoise) {
  EXPECT_EQ(timed_with(RunLength({.asked = 43}, microbatch(0.2)), {swinging}), 43);
}

TEST(RunLength, IsTheLeastForSlowStepsAndConversations) {
  EXPECT_EQ(timed_with(RunLength({}, {60, 3, 1000}), {swinging}), 3);
  EXPECT_EQ(timed_with(RunLength({}, {41, 1, 20}), {swinging}), 1);
}

TEST(RunLength, IsTheMostThatAreEverTimedForAPlanThatTakesNoTime) {
  EXPECT_EQ(timed_with(RunLength({}, microbatch(0)), {swinging}), 20'000);
}

}  // namespace
}  // namespace shardprof
