#include "worker/inspect/flops.hpp"

#include <c10/util/accumulate.h>

#include <map>

namespace shardprof {
namespace {

std::int64_t elements(const Shape& shape) { return c10::multiply_integers(shape); }

std::int64_t product_steps(const Shape& left, const Shape& right) {
  return elements(left) * (right.size() > 1 ? right.back() : 1);
}

/// Of (input, weight, bias, stride, padding, dilation, transposed, ...).
std::int64_t convolution_steps(c10::ArrayRef<Shape> shapes, c10::ArrayRef<c10::IValue> values) {
  constexpr std::size_t transposed = 6;
  const Shape& input = shapes[0];
  const Shape& weight = shapes[1];
  if (values.size() <= transposed || !values[transposed].isBool() ||
      input.size() != weight.size()) {
    return 0;
  }
  // The whole weight is applied at each place of the output, or if transposed of the input.
  std::int64_t places = input[0];
  for (std::size_t dim = 2; dim < input.size(); ++dim) {
    const auto setting = [&](std::size_t argument) -> std::int64_t {
      const c10::ArrayRef<c10::IValue> list = values[argument].toListRef();
      return list.at(std::min(dim - 2, list.size() - 1)).toInt();
    };
    const std::int64_t span = setting(5) * (weight[dim] - 1) + 1;
    places *= values[transposed].toBool() ? input[dim]
                                          : (input[dim] + 2 * setting(4) - span) / setting(3) + 1;
  }
  return places * elements(weight);
}

/// Masked places count too.
std::int64_t attention_steps(const Shape& query, const Shape& key, const Shape& value) {
  if (query.size() < 2 || key.size() < 2 || value.empty() || query.back() == 0) return 0;
  return elements(query) / query.back() * key[key.size() - 2] * (query.back() + value.back());
}

}  // namespace

std::uint64_t count_flops(const std::string& name, c10::ArrayRef<Shape> shapes,
                          c10::ArrayRef<c10::IValue> values) {
  static const std::map<std::string, std::size_t> first_factor{
      {"aten::mm", 0},     {"aten::bmm", 0},   {"aten::mv", 0},
      {"aten::dot", 0},    {"aten::addmm", 1}, {"aten::baddbmm", 1},
      {"aten::addbmm", 1}, {"aten::addmv", 1}, {"aten::_addmm_activation", 1}};
  std::int64_t steps = 0;
  const std::string out_of_place = name.substr(0, name.find_last_not_of('_') + 1);
  if (const auto at = first_factor.find(out_of_place); at != first_factor.end()) {
    if (shapes.size() > at->second + 1) {
      steps = product_steps(shapes[at->second], shapes[at->second + 1]);
    }
  } else if (name == "aten::_convolution" && shapes.size() > 2) {
    steps = convolution_steps(shapes, values);
  } else if (name.starts_with("aten::_scaled_dot_product_") && !name.ends_with("_math") &&
             shapes.size() > 2) {
    steps = attention_steps(shapes[0], shapes[1], shapes[2]);
  }
  return 2 * static_cast<std::uint64_t>(steps);
}

}  // namespace shardprof
