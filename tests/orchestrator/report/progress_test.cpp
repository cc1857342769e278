#include "orchestrator/report/progress.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

const SweepSettings settings{.iterations = 10, .warmup_passes = 3};

TEST(RemainingSeconds, IsUnknownBeforeTheFirstPass) {
  EXPECT_FALSE(remaining_seconds({{.range = {1, 1}}}, settings, 1).has_value());
}

TEST(RemainingSeconds, JudgesRangesThatHaveNotRunByTheLayersThatHave) {
  const std::vector<Job> jobs{
      {.range = {1, 1}, .state = Job::State::done, .last_pass_s = 1},
      {.range = {2, 2}, .samples_s = {3, 3}, .state = Job::State::running, .last_pass_s = 3},
      {.range = {3, 3}, .state = Job::State::failed},
      {.range = {1, 2}}};
  EXPECT_EQ(remaining_seconds(jobs, settings, 0.5), 8 * 3 + 13 * (2 * 2) + 0.5);
}

}  // namespace
}  // namespace shardprof
