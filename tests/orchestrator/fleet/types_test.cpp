#include "orchestrator/fleet/types.hpp"

#include <gmock/gmock.h>

namespace shardprof::fleet {
namespace {

using testing::ElementsAre;

rpc::Description host_with(const std::string& system, const std::string& settings) {
  yaml::Node machine =
      yaml::parse("{cpu: 'Intel(R) Xeon(R) Gold 6248 CPU @ 2.50GHz', memory_bytes: 17179869184}");
  yaml::Node run = yaml::parse("{device: cpu, threads: 4, cpus: 0-3, environment: {}}");
  machine.update(yaml::parse(system));
  run.update(yaml::parse(settings));
  return {from_yaml<System>(machine), from_yaml<Settings>(run)};
}

std::vector<std::string> types_of(std::vector<HostRecord> hosts) {
  assign_types(hosts);
  std::vector<std::string> types;
  std::ranges::transform(hosts, std::back_inserter(types), &HostRecord::type);
  return types;
}

HostRecord timed(const std::string& name, double seconds, const std::string& type = "") {
  return {.name = name, .kind = "k", .type = type, .common_s = seconds};
}

TEST(Types, AreApartOnlyIfOneHostWasTheSlowerInEveryRound) {
  std::vector<HostRecord> hosts{timed("a", 1), timed("b", 1.3)};
  hosts[0].rounds_s = {1, 1.4, 1.1};
  hosts[1].rounds_s = {1.3, 1.5, 1.3};
  EXPECT_THAT(types_of(hosts), ElementsAre("k", "k-b"));
  hosts[1].rounds_s[1] = 1.35;
  EXPECT_THAT(types_of(hosts), ElementsAre("k", "k"));
}

TEST(Turns, AreTakenByRanksThatAChainOfSharedCpusJoins) {
  const auto on = [](const std::string& machine, const Cpus& cpus) {
    return Host{.self = {.machine = machine, .cpus = cpus}};
  };
  const Hosts hosts{on("x", {0}), on("x", {1}), on("x", {2}), on("x", {0, 2}), on("y", {0})};
  EXPECT_THAT(lines_of(hosts, Turns::on_shared_cpus), ElementsAre(0, 1, 0, 0, 4));
  EXPECT_THAT(lines_of(hosts, Turns::all), ElementsAre(0, 0, 0, 0, 4));
  EXPECT_THAT(lines_of(hosts, Turns::none), ElementsAre(0, 1, 2, 3, 4));
}

TEST(Kind, IsNamedAfterTheProcessorAndThreads) {
  EXPECT_THAT(kind_of(host_with("{}", "{}")),
              testing::MatchesRegex("intel-xeon-gold-6248-4t-[0-9a-f]{6}"));
}

TEST(Kind, IgnoresWhatDiffersBetweenEqualHosts) {
  EXPECT_EQ(kind_of(host_with(
                "{memory_bytes: 17170000000, os: other}",
                "{cpus: 4-7, memory_budget_bytes: 5, environment: {CUDA_VISIBLE_DEVICES: 1}}")),
            kind_of(host_with("{}", "{}")));
}

TEST(Kind, FollowsAllThatChangesTimesOrCapacity) {
  std::set<std::string> kinds{kind_of(host_with("{}", "{}"))};
  for (const char* system :
       {"{cpu_capability: AVX2}", "{memory_bytes: 8589934592}", "{libtorch: 2.10.0}"}) {
    kinds.insert(kind_of(host_with(system, "{}")));
  }
  for (const char* settings : {"{threads: 2}", "{cpus: 0-7}", "{cpu_quota: 0.5}",
                               "{device: 'cuda:0'}", "{environment: {MKL_CBWR: SSE2}}"}) {
    kinds.insert(kind_of(host_with("{}", settings)));
  }
  EXPECT_EQ(kinds.size(), 9);
}

TEST(Types, SlowHostsAreSetApartAndJoinEachOther) {
  EXPECT_THAT(types_of({timed("a", 2.1), timed("b", 1.1), timed("c", 1), timed("d", 2)}),
              ElementsAre("k-d", "k", "k", "k-d"));
}

TEST(Types, DoNotCreepFromOneHostToTheNext) {
  EXPECT_THAT(types_of({timed("a", 1), timed("b", 1.15), timed("c", 1.3)}),
              ElementsAre("k", "k", "k-c"));
}

TEST(Types, MicrosecondsAreNoDifference) {
  EXPECT_THAT(types_of({timed("a", 20e-6), timed("b", 90e-6)}), ElementsAre("k", "k"));
}

TEST(Types, AFasterNewcomerDoesNotTakeOverTheRowsOfOthers) {
  EXPECT_THAT(types_of({timed("new", 1), timed("old", 2, "k")}), ElementsAre("k-new", "k"));
}

TEST(Types, AHostWithoutATimeGoesByItsKind) {
  EXPECT_THAT(types_of({{.name = "a", .kind = "k"},
                        timed("b", 1),
                        timed("c", 2),
                        {.name = "d", .kind = "other"}}),
              ElementsAre("k", "k", "k-c", "other"));
}

TEST(Deal, InterleavesAndEvensOutTheCosts) {
  EXPECT_THAT(deal({1, 1, 1, 1}, 2), ElementsAre(0, 1, 0, 1));
  EXPECT_THAT(deal({3, 1, 1, 1, 1}, 2), ElementsAre(0, 1, 1, 1, 0));
}

TEST(CommonLayers, AreInTheMiddleOrAllThereAre) {
  EXPECT_EQ(common_layers(48), (LayerRange{23, 26}));
  EXPECT_EQ(common_layers(1), (LayerRange{1, 1}));
}

}  // namespace
}  // namespace shardprof::fleet
