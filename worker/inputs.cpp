#include "worker/inputs.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include "worker/dtypes.hpp"

namespace shardprof {
namespace {

at::Tensor make_tensor(const TensorSpec& spec, const Shape& sizes, const at::Generator& random) {
  const c10::ScalarType type = spec.dtype.empty() ? at::kFloat : parse_dtype(spec.dtype);
  if (c10::isComplexType(type)) return at::randn(sizes, random, at::kComplexFloat).to(type);
  if (c10::isFloatingType(type)) return at::randn(sizes, random, at::kFloat).to(type);
  const std::int64_t limit = type == at::kBool ? 2 : spec.limit;
  return limit > 0 ? at::randint(limit, sizes, random, at::kLong).to(type) : at::ones(sizes, type);
}

}  // namespace

std::vector<c10::IValue> make_inputs(const std::vector<TensorSpec>& specs,
                                     std::int64_t batch_size) {
  const at::Generator random = at::detail::createCPUGenerator(0);
  std::vector<c10::IValue> inputs;
  inputs.reserve(specs.size());
  for (const TensorSpec& spec : specs) {
    check_tensor_size(spec, batch_size);
    inputs.emplace_back(make_tensor(spec, sizes_at(spec, batch_size), random));
  }
  return inputs;
}

}  // namespace shardprof
