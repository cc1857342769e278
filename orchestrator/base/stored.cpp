#include "orchestrator/base/stored.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {

namespace stored {
namespace {

std::int64_t read_size(const yaml::Node& node) { return node.as_int(0, limits::tensor_elements); }

}  // namespace

yaml::Node write_dim(const Dim& dim) {
  return dim.axis ? yaml::text(to_string(dim)) : yaml::integer(dim.size);
}

Dim read_dim(const yaml::Node& node) {
  const std::vector<std::string> factors = split(node.scalar, '*');
  const auto* entry = std::ranges::find(workload_axes, trim(factors.back()), &AxisEntry::name);
  if (factors.size() > 2 || entry == workload_axes.end()) return {read_size(node)};
  yaml::Node factor = node;
  factor.scalar = factors.size() == 2 ? factors[0] : "1";
  return {read_size(factor), entry->axis};
}

std::vector<Shape> read_shapes(const yaml::Node& node) {
  return yaml::read_list(node, [&](const yaml::Node& shape) {
    if (shape.kind != yaml::Node::Kind::list) {
      throw yaml::BadValue(shape.line, node.key + " must be a list of lists, such as [[197, 768]]");
    }
    return yaml::read_list(shape, read_size);
  });
}

yaml::Node write_rounded(double value, int decimals) {
  if (decimals == 0) return to_yaml(whole_bytes(value));
  const double scale = std::pow(10, decimals);
  return yaml::number(std::round(value * scale) / scale);
}

yaml::Node other_keys(const yaml::Node& node, const Keys& known) {
  yaml::Node others{.kind = yaml::Node::Kind::map, .line = node.line};
  std::ranges::copy_if(
      node.as_map(), std::back_inserter(others.items),
      [&](const yaml::Node& item) { return std::ranges::count(known, item.key) == 0; });
  return others;
}

}  // namespace stored

void refuse_unknown_keys(const yaml::Node& node, const std::vector<std::string>& known) {
  constexpr std::size_t longest_key = 60;
  for (const yaml::Node& item : node.as_map()) {
    if (std::ranges::count(known, item.key) > 0) continue;
    const std::string key = item.key.substr(0, longest_key);
    throw yaml::BadValue(item.line, fmt::format("unknown key '{}'; did you mean {}?", key,
                                                nearest(lower_case(key), known, 1).at(0)));
  }
}

}  // namespace shardprof
