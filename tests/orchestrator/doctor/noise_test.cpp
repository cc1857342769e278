#include <gmock/gmock.h>

#include "orchestrator/doctor/checks.hpp"

namespace shardprof {
namespace {

TEST(Noise, ARareSlowPassIsHarmless) {
  std::vector<double> passes_s(19, 1.04);
  passes_s.insert(passes_s.end(), {1, 9});
  const Finding finding = judge_passes(passes_s);
  EXPECT_EQ(finding.status, Finding::Status::ok);
  EXPECT_THAT(finding.text, testing::HasSubstr("took 4% longer"));
}

TEST(Noise, ManySlowPassesAreAWarning) {
  const Finding finding = judge_passes({1, 1, 1, 1.5, 1.5, 1.5});
  EXPECT_EQ(finding.status, Finding::Status::warning);
  EXPECT_THAT(finding.text, testing::HasSubstr("took 50% longer"));
}

}  // namespace
}  // namespace shardprof
