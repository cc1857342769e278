#include <gmock/gmock.h>

#include "orchestrator/profile/recorder.hpp"

namespace shardprof {
namespace {

const StoppingRule ten_passes{.warmup_passes = 3, .iterations = 10};

TEST(RemainingSeconds, IsUnknownBeforeTheFirstPass) {
  EXPECT_FALSE(remaining_seconds({{.range = {1, 1}}}, ten_passes, 1).has_value());
}

TEST(RemainingSeconds, JudgesRangesThatHaveNotRunByTheLayersThatHave) {
  const std::vector<Job> jobs{{.range = {1, 1}, .state = Job::State::done, .last_turn_s = 1},
                              {.range = {2, 2},
                               .samples = {{3, 3}},
                               .state = Job::State::running,
                               .last_turn_s = 3,
                               .warm = true},
                              {.range = {3, 3}, .state = Job::State::failed},
                              {.range = {1, 2}}};
  EXPECT_EQ(remaining_seconds(jobs, ten_passes, 0.5), 8 * 3 + 13 * (2 * 2) + 0.5);
}

TEST(RemainingSeconds, FollowsTheTimeLimitOnceTenSamplesHaveNotBeenEnough) {
  std::vector<Job> jobs{
      {.range = {1, 1}, .state = Job::State::running, .last_turn_s = 2, .warm = true}};
  EXPECT_EQ(remaining_seconds(jobs, {}, 0), 20);
  EXPECT_EQ(remaining_seconds(jobs, {.max_time_s = 1}, 0), 10);
  jobs[0].samples.total_s.resize(10);
  EXPECT_EQ(remaining_seconds(jobs, {}, 0), 40);
  EXPECT_EQ(remaining_seconds(jobs, {.max_time_s = 30}, 0), 10);
}

TEST(RemainingSeconds, ExpectsFewPassesOfAFurtherWorkload) {
  const std::vector<Job> jobs{{.range = {1, 1},
                               .others = {{.samples = {{10}}, .warm = true, .last_turn_s = 10}},
                               .state = Job::State::running,
                               .last_turn_s = 1,
                               .warm = true}};
  EXPECT_EQ(remaining_seconds(jobs, {}, 0), 10 + 4 * 10);
  EXPECT_EQ(remaining_seconds(jobs, {.iterations = 30}, 0), 30 + 29 * 10);
}

}  // namespace
}  // namespace shardprof
