#include "common/tensors.hpp"

#include "common/text.hpp"

namespace shardprof {
namespace {

bool fits(const TensorSpec& spec, const Shape& sizes, std::int64_t batch_size) {
  if (spec.dims.size() != sizes.size()) return false;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (spec.dims[i].per_sample && sizes[i] % batch_size != 0) return false;
  }
  return true;
}

}  // namespace

Shape sizes_at(const TensorSpec& spec, std::int64_t batch_size) {
  Shape sizes;
  for (const Dim& dim : spec.dims) sizes.push_back(dim.size * (dim.per_sample ? batch_size : 1));
  return sizes;
}

Shape sample_shape(const Shape& sizes, std::int64_t batch_size, const TensorSpec* spec) {
  if (spec == nullptr || !fits(*spec, sizes, batch_size)) {
    const bool batched = !sizes.empty() && sizes.front() == batch_size;
    return {sizes.begin() + (batched ? 1 : 0), sizes.end()};
  }
  Shape shape;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (!spec->dims[i].per_sample) {
      shape.push_back(sizes[i]);
    } else if (sizes[i] != batch_size) {
      shape.push_back(sizes[i] / batch_size);
    }
  }
  return shape;
}

std::uint64_t total_bytes(const std::vector<TensorInfo>& tensors) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.bytes;
  return bytes;
}

std::string to_string(const Dim& dim) {
  if (!dim.per_sample) return std::to_string(dim.size);
  return dim.size == 1 ? "batch" : std::to_string(dim.size) + "*batch";
}

std::string to_string(const Shape& shape) {
  return "[" + join(shape, ", ", [](std::int64_t size) { return std::to_string(size); }) + "]";
}

std::string to_string(const std::vector<TensorInfo>& tensors) {
  if (tensors.empty()) return "no tensors";
  return join(tensors, ", ", [](const TensorInfo& tensor) {
    return tensor.dtype.substr(tensor.dtype.find('.') + 1) + to_string(tensor.sizes);
  });
}

}  // namespace shardprof
