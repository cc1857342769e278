#include <array>
#include <cmath>

#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/distinct_weights.hpp"
#include "orchestrator/results/insight.hpp"

namespace shardprof {
namespace {

using yaml::Node;

constexpr std::array phase_keys{std::pair{"before_load", &MemoryPhases::before_load},
                                std::pair{"after_load", &MemoryPhases::after_load},
                                std::pair{"after_passes", &MemoryPhases::after_passes},
                                std::pair{"after_release", &MemoryPhases::after_release},
                                std::pair{"after_trim", &MemoryPhases::after_trim}};

Node operator_to_yaml(const Operator& op) {
  Node node;
  node.set("name", yaml::text(op.name));
  node.set("class", yaml::text(op.kind));
  node.set("calls", bytes_to_yaml(op.calls));
  node.set("self_time", yaml::number(op.self_s));
  node.set("total_time", yaml::number(op.total_s));
  node.set("device_time", yaml::number(op.device_s));
  node.set("flops", bytes_to_yaml(op.flops));
  node.set("input_shapes", shapes_to_yaml(op.input_shapes));
  node.set("module", yaml::text(op.module));
  return node;
}

double quantity_or_zero(const Node& node, std::string_view key) {
  return node.find(key) != nullptr ? node.at(key).as_quantity() : 0;
}

std::uint64_t count_or_zero(const Node& node, std::string_view key) {
  return node.find(key) != nullptr ? read_bytes(node.at(key)) : 0;
}

Operator read_operator(const Node& node) {
  return {.name = node.at("name").as_text(),
          .kind = node.text_or("class", ""),
          .calls = count_or_zero(node, "calls"),
          .self_s = quantity_or_zero(node, "self_time"),
          .total_s = quantity_or_zero(node, "total_time"),
          .device_s = quantity_or_zero(node, "device_time"),
          .flops = count_or_zero(node, "flops"),
          .input_shapes = read_shapes(node.section("input_shapes")),
          .module = node.text_or("module", "")};
}

Operators read_operators(const Node& row) {
  Operators operators{.top = yaml::read_list(row.at("ops"), read_operator),
                      .count = count_or_zero(row, "op_count"),
                      .flops = count_or_zero(row, "flops")};
  for (const Node& kind : row.section("op_classes").as_map()) {
    operators.seconds_by_kind[kind.key] = kind.as_quantity();
  }
  return operators;
}

Node group_to_yaml(const TensorGroup& group) {
  Node node;
  node.set("bytes", bytes_to_yaml(group.bytes));
  node.set("shape", yaml::list_of(group.shape, yaml::integer));
  node.set("dtype", yaml::text(group.dtype));
  node.set("device", yaml::text(group.device));
  node.set("count", bytes_to_yaml(group.count));
  return node;
}

TensorGroup read_group(const Node& node) {
  return {read_bytes(node.at("bytes")),
          yaml::read_list(node.section("shape"), [](const Node& size) { return size.as_int(0); }),
          node.at("dtype").as_text(), node.at("device").as_text(), read_bytes(node.at("count"))};
}

Node tensor_phase_to_yaml(const TensorPhase& phase) {
  Node node;
  node.set("phase", yaml::text(phase.name));
  node.set("reachable_bytes", bytes_to_yaml(phase.reachable_bytes));
  node.set("allocated_bytes", bytes_to_yaml(phase.allocated_bytes));
  if (phase.device_allocated_bytes) {
    node.set("device_allocated_bytes", bytes_to_yaml(*phase.device_allocated_bytes));
  }
  node.set("added", yaml::list_of(phase.added, group_to_yaml));
  node.set("removed", yaml::list_of(phase.removed, group_to_yaml));
  return node;
}

TensorPhase read_tensor_phase(const Node& node) {
  const Node* on_device = node.find("device_allocated_bytes");
  return {node.at("phase").as_text(),
          read_bytes(node.at("reachable_bytes")),
          read_bytes(node.at("allocated_bytes")),
          on_device != nullptr ? std::optional(read_bytes(*on_device)) : std::nullopt,
          yaml::read_list(node.section("added"), read_group),
          yaml::read_list(node.section("removed"), read_group)};
}

}  // namespace

void put_insight(Node& row, const Insight& insight, double pass_s) {
  if (insight.backward_s) row.set("backward_time", yaml::number(*insight.backward_s));
  if (insight.saved_bytes) row.set("saved_bytes", bytes_to_yaml(*insight.saved_bytes));
  if (insight.phases) {
    Node& phases = row.set("memory_phases", yaml::map());
    for (const auto& [key, field] : phase_keys) {
      phases.set(key, bytes_to_yaml(*insight.phases.*field));
    }
  }
  if (insight.growth) {
    row.set("growth_per_pass_bytes", bytes_to_yaml(whole_bytes(insight.growth->bytes_per_pass)));
    row.set("leaking", yaml::boolean(insight.growth->is_steady));
  }
  if (const auto& operators = insight.operators) {
    row.set("flops", bytes_to_yaml(operators->flops));
    if (const auto rate = insight.gflops_per_s(pass_s); rate && std::isfinite(*rate)) {
      row.set("gflops_per_s", yaml::number(*rate));
    }
    Node& kinds = row.set("op_classes", yaml::map());
    for (const auto& [kind, seconds] : operators->seconds_by_kind) {
      kinds.set(kind, yaml::number(seconds));
    }
    row.set("op_count", bytes_to_yaml(operators->count));
    row.set("ops", yaml::list_of(operators->top, operator_to_yaml));
  }
  if (!insight.tensors.empty()) {
    row.set("tensors", yaml::list_of(insight.tensors, tensor_phase_to_yaml));
  }
}

Insight take_insight(Node& row) {
  Insight insight{.tensors = yaml::read_list(row.section("tensors"), read_tensor_phase)};
  if (const Node* time = row.find("backward_time")) insight.backward_s = time->as_quantity();
  if (const Node* bytes = row.find("saved_bytes")) insight.saved_bytes = read_bytes(*bytes);
  if (const Node* phases = row.find("memory_phases")) {
    insight.phases.emplace();
    for (const auto& [key, field] : phase_keys)
      *insight.phases.*field = read_bytes(phases->at(key));
  }
  if (const Node* growth = row.find("growth_per_pass_bytes")) {
    insight.growth = {growth->as_quantity(), row.at("leaking").as_bool()};
    row.erase("leaking");
  }
  if (row.find("ops") != nullptr) {
    insight.operators = read_operators(row);
    for (const char* key : {"flops", "gflops_per_s", "op_classes", "op_count"}) row.erase(key);
  }
  for (const char* key : {"tensors", "backward_time", "saved_bytes", "memory_phases",
                          "growth_per_pass_bytes", "ops"}) {
    row.erase(key);
  }
  return insight;
}

}  // namespace shardprof
