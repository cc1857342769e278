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

std::string read_text(const yaml::Node& node, Spelling spelling, const char* words) {
  if (spelling == Spelling::path) return node.as_path();
  const std::string& text = node.as_text();
  if (text.empty() || spelling == Spelling::any) return text;
  if (spelling == Spelling::dtype) {
    const std::optional<std::string> name = canonical_dtype(text);
    if (!name) node.reject("a type of PyTorch, such as torch.float16 or torch.int64");
    return *name;
  }
  const std::vector<std::string> allowed = split(words, ' ');
  if (std::ranges::count(allowed, text) == 0) node.reject("one of " + join(allowed, ", "));
  return text;
}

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

namespace {

constexpr std::size_t longest_key = 60;

/// The known key that the map lacks and that `key` is a slip for; null if there is none.
const std::string* key_meant(const yaml::Node& node, const std::string& key, const Keys& known) {
  const auto found = std::ranges::find_if(known, [&](const std::string& name) {
    const bool lacks_its_ending = name == key + "_bytes" || name == key + "_size";
    return node.entry(name) == nullptr &&
           (lacks_its_ending || is_slip_for(key.substr(0, longest_key), name));
  });
  return found == known.end() ? nullptr : &*found;
}

}  // namespace

bool is_known_or_own(const std::string& key, const Keys& known) {
  return std::ranges::find(known, key) != known.end() || key.starts_with("x-");
}

std::string describe_unknown_key(const std::string& key, const Keys& known) {
  const std::string shown = key.substr(0, longest_key);
  return fmt::format("unknown key '{}'; did you mean {}?", shown,
                     nearest(lower_case(shown), known, 1).at(0));
}

void refuse_unknown_keys(const yaml::Node& node, const Keys& known) {
  for (const yaml::Node& item : node.as_map()) {
    if (is_known_or_own(item.key, known)) continue;
    const std::string* meant = key_meant(node, item.key, known);
    throw yaml::BadValue(item.line,
                         describe_unknown_key(item.key, meant != nullptr ? Keys{*meant} : known));
  }
}

void refuse_misspelt_keys(const yaml::Node& node, const Keys& known) {
  for (const yaml::Node& item : node.as_map()) {
    if (is_known_or_own(item.key, known)) continue;
    if (const std::string* meant = key_meant(node, item.key, known)) {
      throw yaml::BadValue(item.line, describe_unknown_key(item.key, {*meant}) +
                                          " If it is your own, start it with x-");
    }
  }
}

void drop_templates(yaml::Node& root, const Keys& known) {
  Keys templates;
  for (const yaml::Node& item : root.as_map()) {
    if (item.is_aliased && !is_known_or_own(item.key, known) &&
        key_meant(root, item.key, known) == nullptr) {
      templates.push_back(item.key);
    }
  }
  for (const std::string& key : templates) root.erase(key);
}

}  // namespace shardprof
