#include "worker/tensors/digest.hpp"

#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

namespace shardprof {
namespace {

bool agree(std::initializer_list<float> values, msg::Rounding rounding) {
  return difference(digest_of(at::tensor(values)), digest_of(at::tensor({100.0F, 0.0F})), rounding)
      .empty();
}

TEST(Digest, AllowsForOtherRoundingOnlyWhenToldTo) {
  EXPECT_FALSE(agree({100.0F, 0.01F}, msg::Rounding::alike));
  EXPECT_TRUE(agree({100.0F, 0.01F}, msg::Rounding::differs));
  EXPECT_FALSE(agree({100.0F, 1.0F}, msg::Rounding::differs));
}

}  // namespace
}  // namespace shardprof
