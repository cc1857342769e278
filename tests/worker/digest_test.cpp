#include "worker/tensors/digest.hpp"

#include <ATen/ops/tensor.h>
#include <gmock/gmock.h>

namespace shardprof {
namespace {

bool agree(std::initializer_list<float> values) {
  return difference(digest_of(at::tensor(values)), digest_of(at::tensor({100.0F, 0.0F}))).empty();
}

TEST(Digest, AllowsOnlyForTheLastDigits) {
  EXPECT_TRUE(agree({100.0001F, 0.0F}));
  EXPECT_FALSE(agree({100.0F, 0.01F}));
}

}  // namespace
}  // namespace shardprof
