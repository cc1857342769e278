#include "worker/device/device_memory.hpp"

#include <gmock/gmock.h>

namespace shardprof {
namespace {

constexpr double mebibyte = 1 << 20;

double packed_mebibytes(const std::vector<double>& mebibytes) {
  std::vector<std::uint64_t> sizes;
  sizes.reserve(mebibytes.size());
  for (const double size : mebibytes) sizes.push_back(static_cast<std::uint64_t>(size * mebibyte));
  return static_cast<double>(packed_bytes(sizes)) / mebibyte;
}

TEST(PackedBytes, CountTheGapsInASegment) {
  // Two fit in a segment of 20.
  EXPECT_NEAR(packed_mebibytes({9}), 10, 0.02);
}

TEST(PackedBytes, LetSmallerTensorsFillTheGaps) {
  EXPECT_NEAR(packed_mebibytes({9, 9, 2}), 20, 0.1);
}

TEST(PackedBytes, RoundALargeTensorUpToItsOwnSegment) {
  EXPECT_NEAR(packed_mebibytes({33}), 34, 0.01);
}

TEST(PackedBytes, RoundATinyTensorUpToABlock) { EXPECT_EQ(packed_bytes({4, 0}), 512); }

}  // namespace
}  // namespace shardprof
