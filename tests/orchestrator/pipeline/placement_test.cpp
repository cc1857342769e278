#include "orchestrator/pipeline/placement.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

using testing::HasSubstr;

const Hardware four_cores{.cores = {{0, 1}, {2, 3}, {4, 5}, {6, 7}}, .accelerators = {{"cuda", 2}}};

TEST(Placement, WholeCoresAreUsedBeforeTheirSecondThreads) {
  const Placement roomy = place_stages({{"cpu", 2}, {"cpu", 2}}, four_cores);
  EXPECT_EQ(roomy.places[0].cpus, (Cpus{0, 2}));
  EXPECT_EQ(roomy.places[1].cpus, (Cpus{4, 6}));
  EXPECT_FALSE(roomy.shares_cores);

  const Placement tight = place_stages({{"cpu", 4}, {"cpu", 2}}, four_cores);
  EXPECT_EQ(tight.places[1].cpus, (Cpus{1, 3}));
  EXPECT_TRUE(tight.shares_cores);
  EXPECT_EQ(tight.shortage, "");
}

TEST(Placement, AQuotaLimitsTheCoresAndTheAdviceFitsIt) {
  Hardware limited = four_cores;
  limited.cpu_quota = 5.5;
  EXPECT_THAT(place_stages({{"cpu", 4}, {"cpu", 4}}, limited).shortage, HasSubstr("--threads 2"));
  limited.cpu_quota = 1;
  EXPECT_THAT(place_stages({{"cpu", 1}, {"cpu", 1}}, limited).shortage, HasSubstr("--stages 1"));
}

TEST(Placement, EachStageGetsADeviceThatNoOtherHas) {
  const Placement placement = place_stages({{"cuda"}, {"cuda:0"}}, four_cores);
  EXPECT_EQ(placement.places[0].device, "cuda:1");
  EXPECT_EQ(placement.shortage, "");
  EXPECT_THAT(place_stages({{"cuda"}, {"cuda"}, {"cuda"}}, four_cores).shortage,
              HasSubstr("2 cuda devices"));
  EXPECT_THAT(place_stages({{"cuda:1"}, {"cuda:1"}}, four_cores).shortage, HasSubstr("cuda:1"));
}

}  // namespace
}  // namespace shardprof
