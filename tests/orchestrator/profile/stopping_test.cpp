#include "orchestrator/profile/stopping.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

/// The number of these passes after which the warm-up ends; 0 if it does not.
int warm_after(const std::vector<double>& passes, const StoppingRule& rule = {}) {
  std::vector<double> seen;
  double spent = 0;
  for (const double pass : passes) {
    seen.push_back(pass);
    spent += pass;
    if (is_warm(seen, spent, rule)) return static_cast<int>(seen.size());
  }
  return 0;
}

/// The number of rounds, each `round_s` long, with samples that alternate around 1 by `noise`.
int rounds(double noise, double round_s, const StoppingRule& rule = {}) {
  std::vector<double> samples;
  while (!has_enough(samples, round_s * static_cast<double>(samples.size()), rule)) {
    samples.push_back(samples.size() % 2 == 0 ? 1 + noise : 1 - noise);
  }
  return static_cast<int>(samples.size());
}

TEST(FurtherWorkload, RestsAfterTwoLongPassesThatAgree) {
  EXPECT_TRUE(is_long_and_steady({0.5, 0.52}, {}));
  EXPECT_FALSE(is_long_and_steady({0.5}, {}));
  EXPECT_FALSE(is_long_and_steady({0.5, 0.55}, {}));
  EXPECT_FALSE(is_long_and_steady({0.05, 0.05}, {}));
  EXPECT_FALSE(is_long_and_steady({0.5, 0.5}, {.iterations = 3}));
}

TEST(WarmUp, LastsUntilPassesStopGettingFaster) {
  EXPECT_EQ(warm_after({9, 1, 1, 1, 1}), 4);
  EXPECT_EQ(warm_after({9, 5, 4, 3, 2, 1, 0.99, 1.5, 1}), 8);
}

TEST(WarmUp, HasACap) {
  std::vector<double> passes{1};
  while (passes.size() < 100) passes.push_back(passes.back() * 0.9);
  EXPECT_EQ(warm_after(passes), 20);
  EXPECT_EQ(warm_after(passes, {.max_time_s = 2.5}), 3);
  EXPECT_EQ(warm_after(passes, {.max_time_s = 0.1}), 2);
  EXPECT_EQ(warm_after(passes, {.warmup_passes = 50, .max_time_s = 0.1}), 50);
}

TEST(Rounds, EndOnceTheMedianIsKnownToTwoPercent) {
  EXPECT_EQ(rounds(0.019, 1), 10);
  EXPECT_EQ(rounds(0.021, 1), 30);
}

TEST(Rounds, GoOnForAFewSecondsWhenTheyAreShort) {
  EXPECT_EQ(rounds(0.1, 1.0 / 32), 96);
  EXPECT_EQ(rounds(0.1, 1e-6), most_samples);
}

TEST(Rounds, KeepToATimeLimitButTakeFiveSamples) {
  EXPECT_EQ(rounds(0.1, 1, {.max_time_s = 100}), 100);
  EXPECT_EQ(rounds(0.1, 1, {.max_time_s = 7}), 7);
  EXPECT_EQ(rounds(0.1, 60, {.max_time_s = 7}), 5);
  EXPECT_EQ(rounds(0.1, 1, {.sample_cap = 1}), 5);
}

TEST(Rounds, AreExactlyAsManyAsAskedFor) {
  EXPECT_EQ(rounds(0, 1, {.iterations = 2000}), 2000);
  EXPECT_EQ(rounds(0.5, 1, {.iterations = 1}), 1);
}

}  // namespace
}  // namespace shardprof
