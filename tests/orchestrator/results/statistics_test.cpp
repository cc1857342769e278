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

}  // namespace
}  // namespace shardprof
