#include "orchestrator/pipeline/training.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

using testing::HasSubstr;

GradientCheck checked(double loss, double tied_in_last, double own) {
  const std::vector<msg::FirstStep> stages{
      {.gradients = {{"tied", {3, 4}, 3}, {"own", {own, 1}, 4}}},
      {.loss = loss, .gradients = {{"tied", {tied_in_last, 4}, 3}}}};
  // It was run in two parts, each with a share of the tied weight's gradient.
  return compare_first_steps(
      stages, {2, {{"tied", {1, 1}, 1}, {"own", {1, 1}, 1}, {"tied", {2, 3}, 1}}}, 1e-5);
}

TEST(FirstSteps, MatchWithinTheTolerance) {
  const GradientCheck check = checked(2, 3, 1 + 5e-6);
  EXPECT_EQ(check.difference, "");
  EXPECT_EQ(check.norm, 5);
}

TEST(FirstSteps, DifferInTheLossOrInAnyCopyOfAGradient) {
  EXPECT_THAT(checked(2.001, 3, 1).difference, HasSubstr("the loss is 2.001, not 2"));
  EXPECT_THAT(checked(2, 2, 1).difference, HasSubstr("that of tied is off by 0.25"));
  EXPECT_THAT(checked(2, 3, 1 + 2e-5).difference, HasSubstr("that of own"));
  EXPECT_THAT(checked(std::nan(""), 3, 1).difference, HasSubstr("not finite"));
}

}  // namespace
}  // namespace shardprof
