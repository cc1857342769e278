#include "worker/split/cuts/structure.hpp"

#include <algorithm>
#include <set>

namespace shardprof {
namespace {

/// Each module's calls, in order.
using CallsByModule = std::map<std::string, std::vector<const Call*>>;

/// A cut before it is the layer's own, but for cheap steps that prepare its arguments.
std::string starting_module(const Outline& outline, const CallsByModule& calls, Span layer,
                            const std::string& name) {
  const auto starts_it = [&](const Call& call) {
    return !call.module.empty() && !call.implied && !call.guarded &&
           calls.at(call.module).size() == 1 && layer.begin <= call.span.begin &&
           call.span.begin < layer.end && !is_substantial(outline, {layer.begin, call.span.begin});
  };
  if (calls.contains(name) && starts_it(*calls.at(name).front())) return name;
  const auto found = std::ranges::find_if(
      outline.calls, [&](const Call& call) { return !call.span.empty() && starts_it(call); });
  return found != outline.calls.end() ? found->module : "";
}

/// Gives each module or weight to the layer that starts the stretch in which it is first used.
class Holders {
 public:
  Holders(const Outline& outline, const CallsByModule& calls, const std::vector<Span>& spans,
          std::vector<Structure>& layers)
      : calls_(calls), layers_(layers) {
    for (std::size_t i = 0; i < layers.size(); ++i) {
      if (!layers[i].mid_block) stretches_[spans[i].begin] = i;
    }
    for (const Call& call : outline.calls) {
      if (!call.span.empty() || call.guarded) mark_used(call.module);
    }
    for (const auto& [path, step] : outline.weights) {
      if (!step) continue;
      mark_used(path);
      std::size_t& first = first_reads_.try_emplace(owner_of(path), *step).first->second;
      first = std::min(first, *step);
    }
    for (const std::string& module : outline.modules) first_reads_.erase(owner_of(module));
  }

  /// Owners must come before their parts.
  void add_module(const std::string& module) {
    if (is_held(module)) return;
    if (!used_.contains(module)) {
      hold(module, latest_);
    } else if (const auto found = calls_.find(module); found != calls_.end()) {
      const Call& call = *found->second.front();
      // A guarded call's empty span lies just after its branch or loop.
      const std::size_t last = stretch_at(std::max<std::size_t>(call.span.end, 1) - 1);
      if (call.span.empty() || stretch_at(call.span.begin) == last) hold(module, last);
    }
    // Its weights may be read without a call.
    if (!is_held(module) && first_reads_.contains(module)) {
      hold(module, stretch_at(first_reads_.at(module)));
    }
  }

  void add_weight(const std::string& path, std::optional<std::size_t> step) {
    if (!is_held(path)) hold(path, stretch_at(step.value_or(0)));
  }

 private:
  std::size_t stretch_at(std::size_t step) const {
    return std::prev(stretches_.upper_bound(step))->second;
  }

  void mark_used(std::string path) {
    for (; !path.empty(); path = owner_of(path)) used_.insert(path);
  }

  bool is_held(std::string path) const {
    while (!path.empty() && !held_.contains(path)) path = owner_of(path);
    return !path.empty();
  }

  void hold(const std::string& path, std::size_t layer) {
    held_.insert(path);
    layers_[layer].holds.push_back(path);
    latest_ = layer;
  }

  const CallsByModule& calls_;
  std::vector<Structure>& layers_;
  std::map<std::size_t, std::size_t> stretches_;    // the layer by its first step
  std::map<std::string, std::size_t> first_reads_;  // of modules with no submodules
  std::set<std::string> used_;
  std::set<std::string> held_;
  std::size_t latest_ = 0;
};

}  // namespace

std::vector<Structure> find_structure(const Outline& outline, const std::vector<Block>& blocks,
                                      const std::vector<Span>& layers,
                                      const std::vector<std::string>& names) {
  CallsByModule calls;
  for (const Call& call : outline.calls) calls[call.module].push_back(&call);
  std::vector<Structure> structure;
  for (const Span& layer : layers) {
    const std::string& name = names[structure.size()];
    Structure& entry = structure.emplace_back();
    entry.module = starting_module(outline, calls, layer, name);
    for (const Block& block : blocks) {
      if (layer.begin <= block.span.begin && block.span.begin < layer.end) ++entry.blocks;
      if (block.span.begin < layer.begin && layer.begin < block.span.end) entry.mid_block = true;
    }
  }
  Holders holders(outline, calls, layers, structure);
  for (const std::string& module : outline.modules) holders.add_module(module);
  for (const auto& [path, step] : outline.weights) holders.add_weight(path, step);
  return structure;
}

}  // namespace shardprof
