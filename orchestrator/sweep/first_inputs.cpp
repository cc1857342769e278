#include "orchestrator/sweep/first_inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace shardprof {
namespace {

/// The spec as it would be typed, which cannot say where the batch is or that there is none.
Shape typed_shape(const TensorSpec& spec) { return sample_shape(sizes_at(spec, 2), 2, &spec); }

/// Adds what the manifest knows of the same tensors: names, types, valid values and layout.
std::vector<TensorSpec> completed(std::vector<TensorSpec> specs,
                                  const std::vector<TensorSpec>& known) {
  if (specs.size() != known.size()) return specs;
  for (std::size_t i = 0; i < specs.size(); ++i) {
    TensorSpec& spec = specs[i];
    if (typed_shape(spec) == typed_shape(known[i])) spec.dims = known[i].dims;
    if (spec.dtype.empty()) spec.dtype = known[i].dtype;
    spec.name = known[i].name;
    spec.limit = known[i].limit;
  }
  return specs;
}

/// PipeEdge records no inputs, but its rows have their shapes, and its dtype is the first input's.
std::vector<TensorSpec> specs_of_row(const Row& row, const std::string& dtype) {
  std::vector<TensorSpec> specs;
  for (const Shape& shape : row.shape_in) {
    TensorSpec& spec = specs.emplace_back(TensorSpec{.dtype = dtype, .dims = {{1, true}}});
    for (const std::int64_t size : shape) spec.dims.push_back({size});
  }
  return specs;
}

FirstInputs find_first_inputs(const std::vector<TensorSpec>& typed, int start,
                              const LayerFolder& model, const Results* earlier) {
  if (!typed.empty()) return {start, {completed(typed, model.layer(start).inputs)}};
  if (earlier != nullptr) {
    if (auto after = earlier->inputs.upper_bound(start); after != earlier->inputs.begin()) {
      --after;
      return {after->first, after->second};
    }
    if (!earlier->layer_rows.empty() && earlier->layer_rows.begin()->first.first <= start) {
      const auto& [range, row] = *earlier->layer_rows.begin();
      const bool token_ids = range.first == 1 && earlier->dtype == "torch.int64";
      return {range.first,
              {completed(specs_of_row(row, token_ids ? earlier->dtype : ""),
                         model.layer(range.first).inputs)}};
    }
  }
  if (model.layer(1).inputs.empty()) {
    throw UsageError(
        fmt::format("nothing says what input layer {} takes; give its shape without "
                    "the batch, such as -s 3,224,224 or -s 128:int64",
                    start));
  }
  return {1, {model.layer(1).inputs}};
}

}  // namespace

FirstInputs choose_first_inputs(const std::vector<TensorSpec>& typed, int start,
                                const LayerFolder& model, const Results* earlier,
                                const std::string& dtype) {
  FirstInputs first = find_first_inputs(typed, start, model, earlier);
  for (TensorSpec& spec : first.inputs.tensors) {
    if (spec.dtype.empty()) spec.dtype = dtype;
  }
  return first;
}

}  // namespace shardprof
