#include "orchestrator/results/statistics.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

TEST(Summarise, GivesNumPysFigures) {
  const Summary summary = summarise({10, 1, 4, 3, 2});
  EXPECT_DOUBLE_EQ(summary.mean, 4);
  EXPECT_DOUBLE_EQ(summary.stddev, 3.5355339059327378);
  EXPECT_DOUBLE_EQ(summary.min, 1);
  EXPECT_DOUBLE_EQ(summary.max, 10);
  EXPECT_DOUBLE_EQ(summary.p50, 3);
  EXPECT_DOUBLE_EQ(summary.p90, 7.6);
  EXPECT_DOUBLE_EQ(summary.p95, 8.8);
  EXPECT_DOUBLE_EQ(summary.p99, 9.76);
}

TEST(Summarise, OneSampleHasNoSpread) {
  const Summary summary = summarise({0.5});
  EXPECT_EQ(summary.p99, 0.5);
  EXPECT_EQ(summary.stddev, 0);
}

TEST(MedianInterval, HasTheRanksOfTheSignTest) {
  struct Case {
    int count, rank;
    double level;
  };
  for (const auto [count, rank, level] : {Case{1, 1, 0},
                                          {5, 1, 0.9375},
                                          {6, 1, 0.9688},
                                          {10, 2, 0.9785},
                                          {30, 10, 0.9572},
                                          {100, 40, 0.9648},
                                          {10'000, 4902, 0.9512}}) {
    std::vector<double> samples;
    for (int value = count; value > 0; --value) samples.push_back(value);
    const MedianInterval interval = summarise(samples).median;
    EXPECT_EQ(interval.low, rank) << count;
    EXPECT_EQ(interval.high, count + 1 - rank) << count;
    EXPECT_NEAR(interval.level, level, 1.1e-4) << count;
  }
}

}  // namespace
}  // namespace shardprof
