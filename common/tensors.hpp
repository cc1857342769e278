// Descriptions of tensors that need no LibTorch. Types are spelled as in Python: "torch.float32".
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/fields.hpp"
#include "common/workload.hpp"

namespace shardprof {

using Shape = std::vector<std::int64_t>;

/// A tensor that exists.
struct TensorInfo {
  std::string dtype;
  Shape sizes;
  std::uint64_t bytes = 0;  // elements times element size, whatever the strides

  bool operator==(const TensorInfo&) const = default;
};

/// One dimension: `size`, or `size` times the workload's value on an axis.
struct Dim {
  std::int64_t size = 0;
  std::optional<Workload::Axis> axis;

  static Dim batch(std::int64_t factor = 1) { return {factor, Workload::Axis::batch}; }
  bool follows_batch() const { return axis == Workload::Axis::batch; }
  bool operator==(const Dim&) const = default;
};

/// A tensor under any workload.
struct TensorSpec {
  std::string name;   // of the argument; may be empty
  std::string dtype;  // empty: the model's floating-point type
  std::vector<Dim> dims;
  std::int64_t limit = 0;  // integers are valid in [0, limit); 0 if that is not known

  bool operator==(const TensorSpec&) const = default;

  static constexpr auto fields() {
    return std::tuple{
        field::optional("name", &TensorSpec::name),
        field::always("dtype", &TensorSpec::dtype).dtype(),
        field::required("shape", &TensorSpec::dims),
        field::optional("limit", &TensorSpec::limit),
    };
  }
};

/// A first dimension that equals `batch_size` is taken for the batch; 0 takes none for it.
TensorSpec spec_of(const TensorInfo& tensor, std::int64_t batch_size);

/// Gives `spec` the name, type and limit of `known`, where it has none.
void fill_in(TensorSpec& spec, const TensorSpec& known);

/// Throws `Error` if a tensor of that spec would be past the limits under that workload.
void check_tensor_size(const TensorSpec& spec, const Workload& workload);

Shape sizes_at(const TensorSpec& spec, const Workload& workload);

std::uint64_t bytes_at(const TensorSpec& spec, const Workload& workload);

/// The sizes for one sample. `spec` says which dimensions grow with the batch; where it is null or
/// does not fit, a first dimension that equals the batch size is taken for the batch.
Shape sample_shape(const Shape& sizes, std::int64_t batch_size, const TensorSpec* spec);

/// By the bits in the type's name, such as "torch.float32"; 1 for "torch.bool".
std::uint64_t element_bytes(const std::string& dtype);

/// Whether any of them grows with the batch.
bool any_has_batch(const std::vector<TensorSpec>& specs);

std::uint64_t total_bytes(const std::vector<TensorInfo>& tensors);

/// "batch", "12*batch" or "197".
std::string to_string(const Dim& dim);
/// "[batch, 197, 768]".
std::string to_string(const std::vector<Dim>& dims);
/// "[8, 197, 768]".
std::string to_string(const Shape& shape);
/// "float32[8, 197, 768], int64[8]".
std::string to_string(const std::vector<TensorInfo>& tensors);

}  // namespace shardprof
