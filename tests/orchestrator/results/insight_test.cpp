#include <functional>
#include <gmock/gmock.h>

#include "orchestrator/results/results.hpp"

namespace shardprof {
namespace {

using ByPass = std::function<std::uint64_t(std::uint64_t)>;

std::optional<Growth> growth_of(std::uint64_t passes, const ByPass& tensors, const ByPass& heap) {
  std::vector<HeldBytes> held;
  for (std::uint64_t i = 0; i <= passes; ++i) held.push_back({i, tensors(i) + heap(i), tensors(i)});
  return find_growth(held);
}

std::uint64_t level(std::uint64_t /*pass*/) { return 1000; }

TEST(Growth, AnyTensorThatIsKeptOnEveryPassIsALeak) {
  const ByPass one_float = [](std::uint64_t pass) { return 4 * pass; };
  EXPECT_FALSE(growth_of(4, one_float, level));
  EXPECT_TRUE(growth_of(5, one_float, level).value().is_steady);
}

TEST(Growth, ALeakOnEveryFourthPassHasItsMeanRate) {
  const Growth growth =
      growth_of(22, [](std::uint64_t pass) { return pass / 4 * 4000; }, level).value();
  EXPECT_TRUE(growth.is_steady);
  EXPECT_EQ(growth.bytes_per_pass, 1000);
}

TEST(Growth, ACacheThatIsFilledOnceIsNone) {
  const Growth growth =
      growth_of(12, [](std::uint64_t pass) { return pass > 6 ? 9000 : 0; }, level).value();
  EXPECT_FALSE(growth.is_steady);
  EXPECT_EQ(growth.bytes_per_pass, 0);
}

TEST(Growth, TheRestOfTheHeapMustGrowByMoreThanBookkeepingDoes) {
  EXPECT_FALSE(
      growth_of(12, level, [](std::uint64_t pass) { return 1500 * pass; }).value().is_steady);
  EXPECT_TRUE(
      growth_of(12, level, [](std::uint64_t pass) { return 9000 * pass; }).value().is_steady);
}

}  // namespace
}  // namespace shardprof
