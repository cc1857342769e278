#include "common/text.hpp"
#include "orchestrator/io/json.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

using Kind = yaml::Node::Kind;

Json plain_to_json(const std::string& scalar) {
  const std::string word = lower_case(scalar);
  if (word == "true" || word == "false") return word == "true";
  if (word.find_first_of(".e") == std::string::npos) {
    if (const auto integer = parse_integer(scalar)) return *integer;
  }
  if (const auto number = parse_number(scalar)) return *number;
  return scalar;
}

Json to_json(const yaml::Node& node) {
  if (node.kind == Kind::null) return nullptr;
  if (node.kind == Kind::text) return node.scalar;
  if (node.kind == Kind::plain) return plain_to_json(node.scalar);
  Json container = node.kind == Kind::list ? Json::array() : Json::object();
  for (const yaml::Node& item : node.items) {
    if (node.kind == Kind::list) {
      container.push_back(to_json(item));
    } else {
      container[item.key] = to_json(item);
    }
  }
  return container;
}

}  // namespace

std::string results_json(const Results& results) {
  return json_text(to_json(results_to_yaml(results)));
}

}  // namespace shardprof
