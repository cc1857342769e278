#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include "worker/pipeline/stage_job.hpp"

namespace shardprof {
namespace {

TEST(Varied, NoMicrobatchEqualsOneThatAQueueCouldHoldAndIndicesStayValid) {
  for (const at::Tensor& input :
       {at::randn({4, 1}), at::ones({1, 1}), at::ones({3}, at::kBFloat16), at::randn({2, 2}),
        at::full({1, 1}, 7, at::kLong), at::arange(8).view({4, 2}), at::arange(9).view({9, 1}),
        at::arange(20).view({2, 10})}) {
    for (int number = queue_slots; number < 20; ++number) {
      const at::Tensor now = varied(input, number);
      ASSERT_EQ(now.scalar_type(), input.scalar_type());
      ASSERT_EQ(now.sizes(), input.sizes());
      EXPECT_TRUE(now.abs().max().le(input.abs().max()).item<bool>());
      for (int back = 1; back <= queue_slots; ++back) {
        EXPECT_FALSE(now.equal(varied(input, number - back))) << input;
      }
    }
  }
}

}  // namespace
}  // namespace shardprof
