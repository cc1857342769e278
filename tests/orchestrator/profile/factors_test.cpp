#include "orchestrator/profile/factors.hpp"

#include <gmock/gmock.h>
#include <random>

namespace shardprof {
namespace {

/// Its speed changes by up to three times from round to round. A stage takes 0.6 of its layers'
/// time, and 1.4 times as long beside the other.
class ScriptedMachine {
 public:
  explicit ScriptedMachine(double noise) : noise_(noise) {}

  void add_round(TrialSamples& samples) {
    const double speed = around_one(0.5);
    const auto seconds = [&](double factor) { return speed * factor * around_one(noise_); };
    samples.layers_s.push_back(seconds(2));
    samples.in_turn_s.push_back({seconds(0.6), seconds(0.6)});
    samples.at_once_s.push_back({seconds(0.84), seconds(0.84)});
  }

 private:
  double around_one(double reach) {
    return 1 + reach * (static_cast<double>(random_() % 201) / 100 - 1);
  }

  double noise_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): runs must be alike
};

/// Each round takes that long on the trial's clock, which allows 12 s.
TrialSamples tried(double noise, double round_s) {
  ScriptedMachine machine(noise);
  TrialSamples samples{.stages = 2, .phase = "decode"};
  double now_s = 0;
  const auto add_round = [&](std::size_t /*index*/) {
    machine.add_round(samples);
    now_s += round_s;
  };
  take_rounds({&samples, 1}, add_round, 12, [&] { return now_s; });
  return samples;
}

TEST(Trial, FindsItsFactorsWhateverTheDrift) {
  const TrialSamples samples = tried(0.02, 0.0625);
  EXPECT_NEAR(stage_factor(samples).value, 0.6, 0.01);
  EXPECT_NEAR(sharing_factor(samples).value, 1.4, 0.03);
}

TEST(Trial, EndsOnceItsFactorsAreKnownOrItsTimeIsUpButNotBeforeFiveRounds) {
  EXPECT_EQ(tried(0, 0.125).in_turn_s.size(), 24);
  EXPECT_EQ(tried(0, 1).in_turn_s.size(), 10);
  EXPECT_EQ(tried(0.9, 0.5).in_turn_s.size(), 24);
  EXPECT_EQ(tried(0, 100).in_turn_s.size(), 5);
}

/// The stages do not slow each other down.
double waiting_for(const StageSamples& pattern, const std::string& phase) {
  TrialSamples samples{.stages = 2, .phase = phase};
  for (std::size_t round = 0; round < 48; ++round)
    samples.in_turn_s.push_back(pattern[round % pattern.size()]);
  samples.at_once_s = samples.in_turn_s;
  return sharing_factor(samples).value;
}

TEST(Waiting, IsTheSlowerStagesExcessForATokenButAQueueEvensItOut) {
  const StageSamples by_turns{{11, 9}, {9, 11}};
  EXPECT_NEAR(waiting_for(by_turns, "decode"), 1.1, 1e-9);
  EXPECT_NEAR(waiting_for(by_turns, "prefill"), 1, 1e-9);
}

TEST(Waiting, LeavesOutUnequalStagesAndDriftThatAllShare) {
  EXPECT_NEAR(waiting_for({{2, 3}, {4, 6}, {10, 15}}, "decode"), 1, 1e-9);
}

TEST(Waiting, LeavesOutAStretchOfOtherWorkOnOneCore) {
  StageSamples rounds(48, {2, 2});
  std::fill_n(rounds.begin() + 12, 12, std::vector<double>{2, 6});
  EXPECT_NEAR(waiting_for(rounds, "decode"), 1, 1e-9);
}

}  // namespace
}  // namespace shardprof
