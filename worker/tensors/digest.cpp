#include "worker/tensors/digest.hpp"

#include <ATen/ops/scalar_tensor.h>

#include "common/text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

/// A language model's logits can outweigh the model, so only this many elements of each are kept.
constexpr std::int64_t most_compared_elements = 1 << 20;

at::Tensor elements_of(const at::Tensor& tensor) {
  const at::Tensor all =
      (tensor.is_quantized() ? tensor.dequantize() : tensor.to_dense()).flatten();
  // An odd stride visits every column of the usual sizes.
  const std::int64_t stride = (all.numel() + most_compared_elements - 1) / most_compared_elements;
  return all.slice(0, 0, all.numel(), stride | 1).clone();
}

void add_to_digest(const c10::IValue& value, Digest& digest) {
  const auto add_all = [&](c10::ArrayRef<c10::IValue> items) {
    digest.rest += "(";
    for (const c10::IValue& item : items) add_to_digest(item, digest);
    digest.rest += ") ";
  };
  if (value.isTensor()) {
    if (value.toTensor().defined()) digest.elements.push_back(elements_of(value.toTensor()));
    digest.rest += "tensor ";
  } else if (value.isDouble()) {
    digest.elements.push_back(at::scalar_tensor(value.toDouble(), at::kDouble));
    digest.rest += "float ";
  } else if (value.isTuple()) {
    add_all(value.toTupleRef().elements());
  } else if (value.isList()) {
    add_all(value.toListRef());
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) add_all({entry.key(), entry.value()});
  } else if (value.isObject()) {
    add_all(value.toObjectRef().slots());
  } else if (value.isEnum()) {
    digest.rest += value.toEnumHolder()->name() + " ";
  } else {
    const bool printable = value.isScalar() || value.isString() || value.isNone();
    digest.rest += (printable ? c10::str(value) : value.tagKind()) + " ";
  }
}

/// The same operators run in the same order, so only the alignment of weights can change a result.
/// Fused ones round otherwise, which shows in proportion to the largest values.
bool close(const at::Tensor& actual, const at::Tensor& expected, bool are_fused) {
  if (!expected.is_floating_point() && !expected.is_complex()) return actual.equal(expected);
  if (are_fused && expected.numel() > 0) {
    const auto largest = expected.abs().nan_to_num(0, 0).max().item<double>();
    const double share = expected.element_size() <= 2 ? 5e-2 : 1e-4;
    return actual.allclose(expected, 0, share * largest, /*equal_nan=*/true);
  }
  const double tolerance = expected.element_size() <= 2 ? 1e-2 : 1e-5;
  return actual.allclose(expected, tolerance, tolerance, /*equal_nan=*/true);
}

}  // namespace

Digest digest_of(const c10::IValue& value) {
  Digest digest{.tensors = describe_tensors(value)};
  add_to_digest(value, digest);
  return digest;
}

std::string difference(const Digest& parts, const Digest& whole, bool are_fused) {
  if (parts.tensors != whole.tensors) {
    return "they give " + to_string(parts.tensors) + " for its " + to_string(whole.tensors);
  }
  if (parts.rest != whole.rest) {
    return "they give " + trim(parts.rest) + " for its " + trim(whole.rest);
  }
  for (std::size_t i = 0; i < parts.elements.size(); ++i) {
    if (close(parts.elements[i], whole.elements[i], are_fused)) continue;
    const at::Tensor gap =
        parts.elements[i].to(at::kComplexDouble).sub(whole.elements[i].to(at::kComplexDouble));
    return c10::str("output ", i + 1, " is off by up to ", gap.abs().max().item<double>());
  }
  return "";
}

}  // namespace shardprof
