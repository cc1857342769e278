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

TEST(TimeLimit, FollowsTheConversationButIsAtLeastThreeSeconds) {
  EXPECT_FALSE(is_time_up(5, 9.9, 10, {}));
  EXPECT_TRUE(is_time_up(5, 10, 10, {}));
  EXPECT_TRUE(is_time_up(30, 4, 10, {}));
  EXPECT_FALSE(is_time_up(50, 2.9, 0.1, {}));
  EXPECT_FALSE(is_time_up(50, 15, 10, {.max_time_s = 16}));
}

}  // namespace
}  // namespace shardprof
