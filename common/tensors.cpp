#include "common/tensors.hpp"

#include <algorithm>
#include <charconv>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

bool fits(const TensorSpec& spec, const Shape& sizes, std::int64_t batch_size) {
  if (spec.dims.size() != sizes.size()) return false;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (spec.dims[i].follows_batch() && sizes[i] % batch_size != 0) return false;
  }
  return true;
}

}  // namespace

TensorSpec spec_of(const TensorInfo& tensor, std::int64_t batch_size) {
  TensorSpec spec{.dtype = tensor.dtype};
  for (const std::int64_t size : tensor.sizes) spec.dims.push_back({size});
  if (batch_size > 0 && !spec.dims.empty() && spec.dims[0].size == batch_size) {
    spec.dims[0] = Dim::batch();
  }
  return spec;
}

void fill_in(TensorSpec& spec, const TensorSpec& known) {
  if (spec.name.empty()) spec.name = known.name;
  if (spec.dtype.empty()) spec.dtype = known.dtype;
  if (spec.limit == 0) spec.limit = known.limit;
}

void check_tensor_size(const TensorSpec& spec, const Workload& workload) {
  if (spec.dims.size() > limits::tensor_dims) {
    throw Error("a tensor has more than the limit of " + std::to_string(limits::tensor_dims) +
                " dimensions");
  }
  double elements = 1;
  for (const Dim& dim : spec.dims) {
    elements *= static_cast<double>(std::max<std::int64_t>(dim.size, 1)) *
                static_cast<double>(dim.axis ? workload.on(*dim.axis) : 1);
  }
  if (elements > static_cast<double>(limits::tensor_elements)) {
    throw Error("a tensor of " + to_string(spec.dims) + " has more than the limit of " +
                std::to_string(limits::tensor_elements) +
                " elements; check its shape and the batch");
  }
}

Shape sizes_at(const TensorSpec& spec, const Workload& workload) {
  Shape sizes;
  for (const Dim& dim : spec.dims)
    sizes.push_back(dim.size * (dim.axis ? workload.on(*dim.axis) : 1));
  return sizes;
}

std::uint64_t bytes_at(const TensorSpec& spec, const Workload& workload) {
  std::uint64_t bytes = element_bytes(spec.dtype);
  for (const std::int64_t size : sizes_at(spec, workload))
    bytes *= static_cast<std::uint64_t>(size);
  return bytes;
}

Shape sample_shape(const Shape& sizes, std::int64_t batch_size, const TensorSpec* spec) {
  if (spec == nullptr || !fits(*spec, sizes, batch_size)) {
    const bool batched = !sizes.empty() && sizes.front() == batch_size;
    return {sizes.begin() + (batched ? 1 : 0), sizes.end()};
  }
  // Only one dimension is divided, so that the sizes times the batch give the elements, also for a
  // matrix of every sample against every other.
  Shape shape = sizes;
  const auto dim = std::ranges::find(spec->dims, true, &Dim::follows_batch);
  if (dim == spec->dims.end()) return shape;
  const auto size = shape.begin() + (dim - spec->dims.begin());
  *size /= batch_size;
  if (*size == 1) shape.erase(size);
  return shape;
}

std::uint64_t element_bytes(const std::string& dtype) {
  const std::size_t digits = std::min(dtype.find_first_of("0123456789"), dtype.size());
  std::uint64_t bits = 0;
  std::from_chars(dtype.data() + digits, dtype.data() + dtype.size(), bits);
  return std::max<std::uint64_t>(bits / 8, 1);
}

bool any_has_batch(const std::vector<TensorSpec>& specs) {
  return std::ranges::any_of(specs, [](const TensorSpec& spec) {
    return std::ranges::any_of(spec.dims, &Dim::follows_batch);
  });
}

std::uint64_t total_bytes(const std::vector<TensorInfo>& tensors) {
  std::uint64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.bytes;
  return bytes;
}

std::string to_string(const Dim& dim) {
  if (!dim.axis) return std::to_string(dim.size);
  return (dim.size == 1 ? "" : std::to_string(dim.size) + "*") + entry_of(*dim.axis).name;
}

std::string to_string(const std::vector<Dim>& dims) {
  return "[" + join(dims, ", ", [](const Dim& dim) { return to_string(dim); }) + "]";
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
