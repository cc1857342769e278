#include "worker/tensors/bundle_io.hpp"

#include <ATen/Context.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/quantize_per_tensor.h>
#include <gmock/gmock.h>

#include "common/error.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

c10::IValue tuple(std::vector<c10::IValue> items) {
  return c10::ivalue::Tuple::create(std::move(items));
}

at::Tensor grid() { return at::arange(600, at::kFloat).view({20, 30}); }

TEST(Bundle, KeepsValuesTypesAndStrides) {
  const std::vector<at::Tensor> sent{
      grid().t(),
      grid().slice(0, 7, 15, 2).select(1, 3),
      grid().select(0, 19).expand({4, 30}),
      grid().to(at::kBFloat16),
      grid().gt(7),
      grid().to(at::kComplexFloat).mul(c10::complex<double>(0, 1)).conj(),
      grid().slice(0, 20),
      grid().sum().to(at::kLong)};
  BundleReader reader(publish_bundle(sent));
  const std::vector<at::Tensor> received = tensors_in(reader.fresh_value());
  ASSERT_EQ(received.size(), sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    EXPECT_EQ(received[i].scalar_type(), sent[i].scalar_type()) << i;
    EXPECT_EQ(received[i].strides(), sent[i].strides()) << i;
    EXPECT_TRUE(received[i].equal(sent[i])) << i;
  }
}

TEST(Bundle, CarriesSparseAndQuantizedTensors) {
  BundleReader reader(publish_bundle(
      tuple({grid().to_sparse(), at::quantize_per_tensor(grid(), 1, 0, at::kQInt32)})));
  const std::vector<at::Tensor> received = tensors_in(reader.fresh_value());
  EXPECT_TRUE(received.at(0).is_sparse() && received[0].to_dense().equal(grid()));
  EXPECT_TRUE(received.at(1).is_quantized() && received[1].dequantize().equal(grid()));
}

TEST(Bundle, CarriesMkldnnTensors) {
  if (!at::hasMKLDNN()) GTEST_SKIP() << "this LibTorch has no MKL-DNN";
  BundleReader reader(publish_bundle(grid().to_mkldnn()));
  const at::Tensor received = reader.fresh_value().toTensor();
  EXPECT_TRUE(received.is_mkldnn() && received.to_dense().equal(grid()));
}

TEST(Bundle, ViewsOfOneStorageStillShareItAndOnlyTheirPartIsSent) {
  const at::Tensor whole = grid();
  Bundle bundle = publish_bundle(tuple({whole.select(0, 8), whole.slice(0, 8, 10)}));
  EXPECT_EQ(bundle.segment.size(), 256);
  BundleReader reader(std::move(bundle));
  const std::vector<at::Tensor> received = tensors_in(reader.fresh_value());
  received.at(0).fill_(-1);
  EXPECT_EQ(received.at(1)[0][29].item<float>(), -1);
}

TEST(Bundle, UndoesChangesToDataShapesAndLists) {
  BundleReader reader(publish_bundle(tuple({std::vector{grid()}, 7, c10::IValue()})));
  const c10::IValue first = reader.fresh_value();
  tensors_in(first).at(0).zero_().resize_({1, 40, 30});
  first.toTupleRef().elements()[0].toList().clear();

  const c10::IValue second = reader.fresh_value();

  EXPECT_TRUE(tensors_in(second).at(0).equal(grid()));
  EXPECT_EQ(second.toTupleRef().elements()[1].toInt(), 7);
  EXPECT_TRUE(second.toTupleRef().elements()[2].isNone());
}

TEST(Bundle, ALayoutThatReachesPastItsMemoryIsRefused) {
  Bundle long_storage = publish_bundle(grid());
  long_storage.layout.storages.at(0).offset_bytes = 64;
  EXPECT_THROW(BundleReader(std::move(long_storage)).fresh_value(), Error);
  Bundle long_tensor = publish_bundle(grid());
  long_tensor.layout.table.at(0).sizes = {21, 30};
  EXPECT_THROW(BundleReader(std::move(long_tensor)).fresh_value(), Error);
}

}  // namespace
}  // namespace shardprof
