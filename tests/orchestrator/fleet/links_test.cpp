#include "orchestrator/fleet/links.hpp"

#include <gmock/gmock.h>

namespace shardprof::fleet {
namespace {

using testing::ElementsAre;
using testing::Pair;

/// One message for each rank's hostname.
Hosts hosts_on(const std::string& hostnames) {
  std::vector<rpc::Introduction> ranks;
  for (const char hostname : hostnames) ranks.push_back({.hostname = {hostname}});
  return name_hosts(ranks);
}

TEST(Links, AreAllPairsOfAFewHostsAndGrowLinearlyAfterThat) {
  EXPECT_EQ(pairs_to_probe(hosts_on("a")).size(), 0);
  EXPECT_EQ(pairs_to_probe(hosts_on("abcdefg")).size(), 21);
  EXPECT_EQ(pairs_to_probe(hosts_on("abcdefghijkl")).size(), 36);
}

TEST(Links, WithinAHostAreMeasuredOnlyIfThereIsNoOther) {
  EXPECT_THAT(pairs_to_probe(hosts_on("aab")), ElementsAre(Pair(0, 2), Pair(1, 2)));
  EXPECT_THAT(pairs_to_probe(hosts_on("aa")), ElementsAre(Pair(0, 1)));
}

TEST(Links, AreUnsteadyIfMostTripsAreFarSlowerThanTheBest) {
  EXPECT_TRUE(is_unsteady({.latency_s = 0.004, .least_latency_s = 20e-6}));
  EXPECT_FALSE(is_unsteady({.latency_s = 90e-6, .least_latency_s = 20e-6}));
  EXPECT_FALSE(is_unsteady({.latency_s = 0.03, .least_latency_s = 0.02}));
}

TEST(Links, EndsShareACpuOnlyOnOneMachine) {
  const rpc::Introduction a{.hostname = "a", .machine = "m", .cpus = {0, 1}};
  EXPECT_TRUE(share_a_cpu(a, {.hostname = "b", .machine = "m", .cpus = {1}}));
  EXPECT_FALSE(share_a_cpu(a, {.hostname = "b", .machine = "m", .cpus = {2}}));
  EXPECT_FALSE(share_a_cpu(a, {.hostname = "b", .machine = "n", .cpus = {1}}));
}

TEST(Links, ASlowHostDoesNotMakeItsPartnersLookSlow) {
  const std::vector<Link> links{
      {"a", "b", 1000, 0.001}, {"a", "c", 10, 0.02}, {"b", "c", 11, 0.03}};
  EXPECT_EQ(own_end("a", links)->bytes_per_s, 1000);
  EXPECT_EQ(own_end("a", links)->latency_s, 0.001);
  EXPECT_EQ(own_end("c", links)->bytes_per_s, 11);
  EXPECT_EQ(own_end("c", links)->latency_s, 0.02);
  EXPECT_FALSE(own_end("d", links));
  EXPECT_THAT(unexplained_links(links), testing::IsEmpty());
}

TEST(Links, ASlowUplinkBetweenFastRacksIsFound) {
  const std::vector<Link> links{
      {"a", "b", 1000, 0}, {"c", "d", 1000, 0}, {"b", "c", 100, 0}, {"a", "d", 1000, 0.05}};
  EXPECT_THAT(unexplained_links(links),
              ElementsAre(testing::Field(&Link::from, "b"), testing::Field(&Link::from, "a")));
}

}  // namespace
}  // namespace shardprof::fleet
