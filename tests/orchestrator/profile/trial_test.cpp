#include "orchestrator/profile/trial.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

TEST(EqualParts, FollowTheTimesAndLeaveNoPartEmpty) {
  using Parts = std::vector<LayerRange>;
  EXPECT_EQ(equal_parts({3, 1, 1, 1}, 2), (Parts{{1, 1}, {2, 4}}));
  EXPECT_EQ(equal_parts({1, 1, 1, 1, 1, 1}, 3), (Parts{{1, 2}, {3, 4}, {5, 6}}));
  EXPECT_EQ(equal_parts({1, 1, 1, 100}, 3), (Parts{{1, 2}, {3, 3}, {4, 4}}));
}

}  // namespace
}  // namespace shardprof
