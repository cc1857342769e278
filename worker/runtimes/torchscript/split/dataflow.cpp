#include "worker/runtimes/torchscript/split/dataflow.hpp"

#include <algorithm>
#include <set>
#include <torch/csrc/jit/ir/alias_analysis.h>
#include <unordered_set>

#include "worker/runtimes/torchscript/script/fold.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"

namespace shardprof {
namespace {

namespace aten = c10::aten;
namespace prim = c10::prim;

/// Objects have types that belong to one file, and futures belong to one process.
bool can_be_sent(const c10::Type& type) {
  switch (type.kind()) {
    case c10::TypeKind::ClassType:
    case c10::TypeKind::InterfaceType:
    case c10::TypeKind::FutureType:
    case c10::TypeKind::AwaitType:
    case c10::TypeKind::RRefType:
      return false;
    default:
      return std::ranges::all_of(type.containedTypes(),
                                 [](const c10::TypePtr& item) { return can_be_sent(*item); });
  }
}

bool is_view(const jit::Node* node) {
  const std::vector<c10::Argument>& results = node->schema().returns();
  return results.size() == 1 && results.front().alias_info() != nullptr;
}

/// What tracing records for arithmetic on sizes. Given scalars, these give a scalar.
bool keeps_scalars(const jit::Node* node) {
  static const std::set<c10::Symbol> kinds = {prim::NumToTensor,  aten::add,       aten::sub,
                                              aten::rsub,         aten::mul,       aten::div,
                                              aten::floor_divide, aten::remainder, aten::neg};
  return kinds.contains(node->kind());
}

bool is_container(const jit::Node* node) {
  return node->kind() == prim::TupleConstruct || node->kind() == prim::ListConstruct ||
         node->kind() == prim::DictConstruct;
}

Barrier spanning(const std::vector<std::size_t>& steps, std::string reason) {
  if (steps.empty()) return {};
  const auto [first, last] = std::ranges::minmax(steps);
  return {first, last, std::move(reason)};
}

}  // namespace

std::vector<jit::Value*> values_read_by(jit::Node* node) {
  std::vector<jit::Value*> values = node->inputs().vec();
  const auto add = [&](c10::ArrayRef<jit::Value*> more) {
    std::ranges::copy_if(more, std::back_inserter(values), [&](jit::Value* value) {
      return value->node()->owningBlock() == node->owningBlock();
    });
  };
  for (jit::Block* block : node->blocks()) {
    add(block->outputs());
    for_each_node(block, [&](jit::Node* inner) {
      add(inner->inputs());
      for (jit::Block* nested : inner->blocks()) add(nested->outputs());
    });
  }
  return values;
}

/// What one layer needs, so far as that is known.
struct Dataflow::Needs {
  std::size_t begin = 0;  // its first step
  std::unordered_set<jit::Node*> nodes;
  std::unordered_set<jit::Value*> received;
};

Dataflow::Dataflow(const FlatModel& model) : graph_(model.graph), calls_(model.calls) {
  for (const MutatedAttribute& attribute : model.mutated) {
    for (const jit::Node* node : attribute.accesses) state_.emplace(node, attribute.assigned);
  }
  const jit::AliasDb aliases(graph_, /*isFrozen=*/true);
  std::vector<std::size_t> steps_before;
  for (jit::Node* node : graph_->nodes()) {
    const Role role = role_of(node, aliases);
    steps_before.push_back(steps_.size());
    nodes_[node] = {.role = role, .order = steps_before.size(), .step = steps_.size()};
    if (role == Role::step) steps_.push_back(node);
  }
  steps_before.push_back(steps_.size());
  nodes_[graph_->param_node()] = {};
  nodes_[graph_->return_node()] = {.step = std::max<std::size_t>(steps_.size(), 1) - 1};

  for (Call& call : calls_) {
    call.span = {steps_before.at(call.span.begin), steps_before.at(call.span.end)};
  }
  include_computed_weights(model);
  add_barriers(model, aliases);
}

/// A hook that computes a module's weight runs before the module's call, but belongs to it.
void Dataflow::include_computed_weights(const FlatModel& model) {
  std::unordered_set<const jit::Value*> varying(graph_->inputs().begin() + 1,
                                                graph_->inputs().end());
  std::unordered_map<const jit::Node*, std::string>
      sources;  // the path of a weight that it is made of
  for (jit::Node* node : graph_->nodes()) {
    const std::vector<jit::Value*> read = values_read_by(node);
    const auto attribute = model.attributes.find(node);
    if (std::ranges::any_of(read,
                            [&](const jit::Value* value) { return varying.contains(value); })) {
      varying.insert(node->outputs().begin(), node->outputs().end());
    } else if (attribute != model.attributes.end()) {
      if (!attribute->second.value.isModule()) sources[node] = attribute->second.path;
    } else {
      for (const jit::Value* value : read) {
        if (sources.contains(value->node())) sources.emplace(node, sources.at(value->node()));
      }
    }
  }
  for (Call& call : calls_) {
    const auto is_its_weight = [&](const jit::Node* step) {
      const auto owner = model.owners.find(step);
      return owner != model.owners.end() && owner->second == calls_[call.parent].module &&
             sources.contains(step) && sources.at(step).starts_with(call.module + ".");
    };
    while (!call.span.empty() && call.span.begin > calls_[call.parent].span.begin &&
           is_its_weight(steps_[call.span.begin - 1])) {
      --call.span.begin;
    }
  }
}

bool Dataflow::has_role(const jit::Value* value, Role role) const {
  const auto found = nodes_.find(value->node());
  return found != nodes_.end() && found->second.role == role;
}

bool Dataflow::is_pinned(const jit::Value* value) const {
  if (value == graph_->inputs().front()) return false;  // every layer has a `self`
  return state_.contains(value->node()) ||
         (has_role(value, Role::step) && !can_be_sent(*value->type()));
}

Dataflow::Role Dataflow::role_of(jit::Node* node, const jit::AliasDb& aliases) const {
  if (std::ranges::any_of(node->inputs(), [&](const jit::Value* v) { return is_pinned(v); })) {
    return Role::step;
  }
  if (node->kind() == prim::GetAttr && node->input()->type()->is_module()) {
    const auto state = state_.find(node);
    return state != state_.end() && state->second ? Role::step : Role::weight;
  }
  if (aliases.hasOutputWriters(node)) return Role::step;
  if (node->kind() == prim::Constant || node->kind() == prim::Uninitialized) return Role::constant;
  if (is_container(node)) {
    const auto constant = [&](const jit::Value* v) { return has_role(v, Role::constant); };
    return std::ranges::all_of(node->inputs(), constant) ? Role::constant : Role::container;
  }
  return is_pure(node) && !aliases.hasInputWriters(node) ? role_of_operator(node) : Role::step;
}

Dataflow::Role Dataflow::role_of_operator(const jit::Node* node) const {
  const auto constant = [&](const jit::Value* value) { return has_role(value, Role::constant); };
  const auto plain = [](const jit::Value* value) { return is_plain(*value->type()); };
  const auto scalar = [&](const jit::Value* value) {
    if (value->node()->kind() == prim::Constant) return true;  // larger ones are weights by now
    return plain(value) || has_role(value, Role::scalar);
  };
  const auto inputs = node->inputs();
  if (std::ranges::all_of(inputs, scalar) &&
      (keeps_scalars(node) || std::ranges::all_of(node->outputs(), plain)) &&
      !std::ranges::all_of(inputs, constant)) {
    return Role::scalar;
  }
  if (!std::ranges::all_of(inputs.slice(1), constant)) return Role::step;
  if (constant(inputs[0])) return Role::constant;
  if (asks_for_shape(node) || node->kind() == prim::device) return Role::shape_query;
  return has_role(inputs[0], Role::weight) && is_view(node) ? Role::weight : Role::step;
}

std::size_t Dataflow::step_of(const jit::Node* node) const {
  while (node->owningBlock() != graph_->block()) node = node->owningBlock()->owningNode();
  return nodes_.at(node).step;
}

void Dataflow::add_barriers(const FlatModel& model, const jit::AliasDb& aliases) {
  const auto add_uses = [&](const jit::Value* value, std::vector<std::size_t>& steps) {
    for (const jit::Use& use : value->uses()) steps.push_back(step_of(use.user));
  };
  for (const MutatedAttribute& attribute : model.mutated) {
    std::vector<std::size_t> steps;
    jit::ValueSet reads;
    for (const jit::Node* access : attribute.accesses) {
      if (attribute.assigned) steps.push_back(step_of(access));
      reads.insert(access->outputs().begin(), access->outputs().end());
    }
    for (const jit::Value* read : reads) add_uses(read, steps);
    for (jit::Node* node : steps_) {
      if (aliases.writesToAlias(node, reads)) steps.push_back(step_of(node));
    }
    barriers_.push_back(spanning(
        steps, "forward changes the attribute " + attribute.path +
                   " and uses it on both sides of the cut, but each layer would have its own"));
  }
  for (const jit::Node* node : steps_) {
    for (const jit::Value* value : node->outputs()) {
      if (can_be_sent(*value->type())) continue;
      std::vector<std::size_t> steps = {step_of(node)};
      add_uses(value, steps);
      barriers_.push_back(spanning(
          steps, "a value of type " + value->type()->annotation_str() +
                     " is in use across the cut and cannot pass from one layer to the next"));
    }
  }
}

void Dataflow::require(jit::Value* value, Needs& needs) const {
  jit::Node* node = value->node();
  if (value == graph_->inputs().front() || needs.nodes.contains(node)) return;
  const auto made_earlier = [&](const jit::Value* made) {
    return has_role(made, Role::step) &&
           (made->node() == graph_->param_node() || step_of(made->node()) < needs.begin);
  };
  if (made_earlier(value) ||
      (has_role(value, Role::shape_query) && needs.begin > 0 && made_earlier(node->input(0)))) {
    needs.received.insert(value);
    return;
  }
  needs.nodes.insert(node);
  for (jit::Value* input : values_read_by(node)) require(input, needs);
}

Slice Dataflow::slice_between(std::size_t begin, std::size_t end,
                              std::vector<jit::Value*> outputs) const {
  Needs needs{.begin = begin};
  for (std::size_t step = begin; step < end; ++step) {
    needs.nodes.insert(steps_[step]);
    for (jit::Value* input : values_read_by(steps_[step])) require(input, needs);
  }
  for (jit::Value* output : outputs) require(output, needs);

  Slice slice{.outputs = std::move(outputs), .first = begin == 0, .last = end == steps_.size()};
  // Only now is it known which tensors arrive anyway, so that their sizes need not.
  for (jit::Value* value : std::vector(needs.received.begin(), needs.received.end())) {
    jit::Node* node = value->node();
    if (has_role(value, Role::shape_query) && needs.received.contains(node->input(0))) {
      needs.nodes.insert(node);
      for (jit::Value* input : node->inputs()) require(input, needs);
    } else {
      slice.inputs.push_back(value);
    }
  }
  // The newest comes first, so a new value precedes its residual.
  std::ranges::sort(slice.inputs, [&](const jit::Value* a, const jit::Value* b) {
    return std::pair(nodes_.at(b->node()).order, a->offset()) <
           std::pair(nodes_.at(a->node()).order, b->offset());
  });
  if (slice.first) slice.inputs = graph_->inputs().slice(1).vec();
  slice.nodes.assign(needs.nodes.begin(), needs.nodes.end());
  std::ranges::sort(slice.nodes, {}, [&](const jit::Node* node) { return nodes_.at(node).order; });
  return slice;
}

std::vector<Slice> Dataflow::slice(const std::vector<std::size_t>& starts) const {
  std::vector<Slice> slices(starts.size());
  std::vector<jit::Value*> outputs = graph_->outputs().vec();
  std::size_t end = steps_.size();
  for (std::size_t i = starts.size(); i-- > 0;) {
    slices[i] = slice_between(starts[i], end, outputs);
    outputs = slices[i].inputs;
    end = starts[i];
  }
  return slices;
}

}  // namespace shardprof
