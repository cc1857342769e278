#include "orchestrator/sweep/first_inputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/io/numbers.hpp"

namespace shardprof {
namespace {

/// Takes the manifest's layout for a tensor of the same sizes, as it may have its batch elsewhere.
std::vector<TensorSpec> laid_out_as(std::vector<TensorSpec> specs,
                                    const std::vector<TensorSpec>& known) {
  for (std::size_t i = 0; i < std::min(specs.size(), known.size()); ++i) {
    if (typed_sizes(specs[i]) == typed_sizes(known[i])) specs[i].dims = known[i].dims;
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

}  // namespace

Inputs model_inputs_given(const Inputs& given, int start, const Results* earlier) {
  if (start == 1 && given.are_given()) return given;
  return earlier != nullptr && earlier->inputs.contains(1) ? earlier->inputs.at(1) : Inputs{};
}

FirstInputs choose_first_inputs(const Inputs& given, int start, const LayerFolder& model,
                                const Results* earlier) {
  if (given.are_given()) {
    FirstInputs first{start, given};
    first.inputs.tensors = laid_out_as(given.shapes, model.layer(start).inputs);
    return first;
  }
  if (earlier != nullptr) {
    if (auto after = earlier->inputs.upper_bound(start); after != earlier->inputs.begin()) {
      --after;
      return {after->first, after->second};
    }
    if (!earlier->layer_rows.empty() && earlier->layer_rows.begin()->first.first <= start) {
      const auto& [range, row] = *earlier->layer_rows.begin();
      const bool token_ids = range.first == 1 && earlier->dtype == "torch.int64";
      return {range.first,
              {laid_out_as(specs_of_row(row, token_ids ? earlier->dtype : ""),
                           model.layer(range.first).inputs)}};
    }
  }
  if (model.layer(1).inputs.empty()) {
    throw UsageError(
        fmt::format("nothing says what input layer {} takes; give its shape without "
                    "the batch, such as -s 3,224,224 or -s 128:int64, or --inputs",
                    start));
  }
  return {1, {model.layer(1).inputs}};
}

}  // namespace shardprof
