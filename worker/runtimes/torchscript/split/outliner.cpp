#include "worker/runtimes/torchscript/split/outliner.hpp"

#include <algorithm>
#include <unordered_set>

#include "worker/runtimes/torchscript/script/fold.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/runtimes/torchscript/split/operators.hpp"

namespace shardprof {
namespace {

/// What a node reads, looking through the containers and views that are not steps.
struct Sources {
  std::vector<std::size_t> flows;
  std::vector<const Attribute*> weights;
};

/// The number of features that the operator gives, if its weight tells.
std::uint64_t width_after(const Step& step, const Sources& sources) {
  for (const Attribute* weight : sources.weights) {
    if (!weight->value.isTensor() || weight->value.toTensor().dim() < 2) continue;
    if (step.op == "linear" || step.op == "conv") return weight->value.toTensor().size(0);
    if (step.work > 0 || is_lookup(step)) return weight->value.toTensor().size(-1);
  }
  return 0;
}

class Outliner {
 public:
  Outliner(const FlatModel& model, const Trace* trace) : model_(model), trace_(trace) {
    if (trace == nullptr) return;
    const std::vector<jit::Node*> nodes(model.graph->nodes().begin(), model.graph->nodes().end());
    for (const Event& event : trace->events) events_[nodes[event.node]] = &event;
  }

  Outline run(const Dataflow& dataflow) && {
    outline_.calls = with_implied_calls(dataflow.calls());
    outline_.barriers = dataflow.barriers();
    for (const jit::NameModule& part : model_.module.named_modules()) {
      if (!part.name.empty() && true_name(part.name) == part.name) {
        outline_.modules.push_back(part.name);
      }
    }
    for (const jit::NameTensor& weight : model_.module.named_parameters()) add_weight(weight.name);
    for (const jit::NameTensor& weight : model_.module.named_buffers()) add_weight(weight.name);
    add_arguments();
    for (jit::Node* node : dataflow.steps()) add_step(node);
    read_by(model_.graph->return_node());
    return std::move(outline_);
  }

 private:
  void add_weight(const std::string& path) {
    if (!is_made_up(path)) outline_.weights.try_emplace(true_name(path));
  }

  void add_flow(const jit::Value* value, std::uint64_t size) {
    if (is_plain(*value->type())) return;
    flows_[value] = outline_.flows.size();
    outline_.flows.push_back({.from = outline_.steps.size(), .size = size});
  }

  /// Only their sum matters, and only as a yardstick for the first cuts.
  void add_arguments() {
    const auto arguments = model_.graph->inputs().slice(1);
    for (const jit::Value* argument : arguments) {
      add_flow(argument, trace_ != nullptr ? total_bytes(trace_->inputs) / arguments.size() : 1);
    }
  }

  void collect(const jit::Value* value, Sources& sources,
               std::unordered_set<const jit::Value*>& seen) const {
    if (is_plain(*value->type()) || !seen.insert(value).second) return;
    if (const auto flow = flows_.find(value); flow != flows_.end()) {
      sources.flows.push_back(flow->second);
    } else if (const auto read = model_.attributes.find(value->node());
               read != model_.attributes.end()) {
      if (!read->second.value.isModule()) sources.weights.push_back(&read->second);
    } else {
      for (const jit::Value* input : value->node()->inputs()) collect(input, sources, seen);
    }
  }

  /// Enters the node, which is the next step or the return, as a reader.
  Sources read_by(jit::Node* node) {
    Sources sources;
    std::unordered_set<const jit::Value*> seen;
    for (const jit::Value* value : values_read_by(node)) collect(value, sources, seen);
    for (const std::size_t flow : sources.flows) {
      outline_.flows[flow].readers.push_back(outline_.steps.size());
    }
    return sources;
  }

  std::uint64_t estimated_size(const Step& step, const Sources& sources) const {
    if (const std::uint64_t width = width_after(step, sources)) return width;
    std::uint64_t size = 1;
    for (const std::size_t flow : sources.flows) {
      const std::uint64_t read = outline_.flows[flow].size;
      size = step.op == "cat" ? size + read : std::max(size, read);
    }
    return size;
  }

  void add_step(jit::Node* node) {
    const Sources sources = read_by(node);
    // Asking for a weight's device or type is no use of it.
    const bool gives_tensors = !std::ranges::all_of(
        node->outputs(), [](const jit::Value* output) { return is_plain(*output->type()); });
    const bool checks = !node->blocks().empty() && work_of(node) == 0;
    Step step{.op = operator_name(node),
              .work = work_of(node),
              .has_weights = gives_tensors && !checks && !sources.weights.empty(),
              .reads = sources.flows};
    if (step.has_weights && !is_made_up(sources.weights.front()->path)) {
      step.weight = sources.weights.front()->path;
    }
    if (const auto owner = model_.owners.find(node); owner != model_.owners.end())
      step.module = owner->second;
    for (const Attribute* weight : sources.weights) {
      if (step.has_weights) step.weights_bytes += stored_bytes(weight->value);
      const auto known = outline_.weights.find(true_name(weight->path));
      if (gives_tensors && known != outline_.weights.end() && !known->second) {
        known->second = outline_.steps.size();
      }
    }
    const std::uint64_t estimate = estimated_size(step, sources);
    outline_.steps.push_back(std::move(step));
    const auto event = events_.find(node);
    for (const jit::Value* output : node->outputs()) {
      add_flow(output, event == events_.end()
                           ? estimate
                           : total_bytes(event->second->results.at(output->offset()).tensors));
    }
  }

  const FlatModel& model_;
  const Trace* trace_;
  std::unordered_map<const jit::Node*, const Event*> events_;
  std::unordered_map<const jit::Value*, std::size_t> flows_;
  Outline outline_;
};

}  // namespace

Outline outline_of(const FlatModel& model, const Dataflow& dataflow, const Trace* trace) {
  return Outliner(model, trace).run(dataflow);
}

}  // namespace shardprof
