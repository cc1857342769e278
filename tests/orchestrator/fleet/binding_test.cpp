#include "orchestrator/fleet/binding.hpp"

#include <gmock/gmock.h>

namespace shardprof::fleet {
namespace {

const std::vector<Cpus> cores{{0, 5}, {1, 6}, {2, 7}, {3, 8}, {4, 9}};

TEST(Share, OfALoneRankIsTheWholeHost) { EXPECT_EQ(cpus_text(share_of(cores, 0, 1)), "0-9"); }

TEST(Share, IsEqualWholeCores) {
  EXPECT_EQ(cpus_text(share_of(cores, 0, 2)), "0-1,5-6");
  EXPECT_EQ(cpus_text(share_of(cores, 1, 2)), "2-3,7-8");
}

TEST(Share, IsOneCoreInTurnWhereTheyAreTooFew) {
  EXPECT_EQ(cpus_text(share_of(cores, 6, 7)), "1,6");
}

}  // namespace
}  // namespace shardprof::fleet
