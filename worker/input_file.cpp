#include "worker/input_file.hpp"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <numeric>

#include "common/array_file.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/dtypes.hpp"

namespace shardprof {
namespace {

struct Array {
  std::string name;
  at::Tensor tensor;
};

std::vector<Array> read_tensors(const std::string& path) {
  std::vector<Array> arrays;
  read_arrays(path, [&](const std::string& name, const NpyHeader& header) {
    Shape sizes = header.tensor.sizes;
    Shape axes(sizes.size());
    std::iota(axes.begin(), axes.end(), 0);
    if (header.fortran_order) {
      std::ranges::reverse(sizes);
      std::ranges::reverse(axes);
    }
    const at::Tensor stored = at::empty(sizes, parse_dtype(header.tensor.dtype));
    arrays.push_back({name, stored.permute(axes)});
    return std::span(static_cast<char*>(stored.data_ptr()), stored.nbytes());
  });
  // The order in the file is an accident of saving, and must not change the times.
  for (Array& array : arrays) array.tensor = array.tensor.contiguous();
  return arrays;
}

/// NumPy calls arrays that were saved without a name arr_0, arr_1 and so on.
bool is_named(const Array& array) { return !array.name.empty() && !array.name.starts_with("arr_"); }

bool takes_a_sequence(c10::ArrayRef<c10::Argument> parameters) {
  if (parameters.empty()) return false;
  const c10::TypeKind kind = parameters[0].type()->kind();
  return kind == c10::TypeKind::TupleType || kind == c10::TypeKind::ListType;
}

}  // namespace

std::vector<at::Tensor> read_input_file(const std::string& path,
                                        c10::ArrayRef<c10::Argument> parameters,
                                        std::vector<std::string>& notes) {
  const std::vector<Array> arrays = read_tensors(path);
  if (takes_a_sequence(parameters))
    return c10::fmap(arrays, [](const Array& array) { return array.tensor; });

  std::vector<at::Tensor> matched(parameters.size());
  const auto lacks_one = [&] {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (!matched[i].defined() && !parameters[i].default_value()) return true;
    }
    return false;
  };
  std::vector<Array> rest;
  for (const Array& array : arrays) {
    const auto* parameter = std::ranges::find(parameters, array.name, &c10::Argument::name);
    if (parameter == parameters.end()) {
      rest.push_back(array);
    } else {
      matched[parameter - parameters.begin()] = array.tensor;
    }
  }
  // A tokenizer's file often has more than the model takes.
  if (rest.size() < arrays.size() && !lacks_one() && std::ranges::all_of(rest, is_named)) {
    if (!rest.empty()) {
      notes.push_back(c10::str("forward has no argument for ",
                               join(rest, ", ", std::mem_fn(&Array::name)), " of ", path,
                               ", so it is left out"));
    }
    return matched;
  }
  auto next = rest.begin();
  for (at::Tensor& tensor : matched) {
    if (!tensor.defined() && next != rest.end()) tensor = (next++)->tensor;
  }
  if (next == rest.end() && !lacks_one()) return matched;
  const auto label = [](const Array& array) {
    return array.name.empty() ? "one array" : array.name;
  };
  throw Error(c10::str("forward takes (", join(parameters, ", ", std::mem_fn(&c10::Argument::name)),
                       ") but ", path, " has (", join(arrays, ", ", label),
                       "); save one array per argument, under its name"));
}

}  // namespace shardprof
