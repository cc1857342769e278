#include "worker/runtimes/cuts/cuts.hpp"

#include <set>

#include "common/error.hpp"
#include "worker/runtimes/cuts/blocks.hpp"

namespace shardprof {
namespace {

// The cuts that `--granularity sublayer` adds.

std::vector<std::size_t> between_residuals(const Outline& outline, const Residuals& residuals,
                                           Span layer) {
  std::vector<std::size_t> cuts;
  std::size_t previous = layer.begin;
  for (const Span& residual : residuals) {
    if (!layer.holds(residual) || work_in(outline, {previous, residual.begin}) == 0) continue;
    previous = residual.begin;
    cuts.push_back(previous);
  }
  return cuts;
}

/// The outermost modules that share the span's work, or failing those its operators.
std::vector<Span> working_parts(const Outline& outline, Span span) {
  const std::size_t work = work_in(outline, span);
  std::vector<Span> parts;
  for (const Call& call : outline.calls) {
    if (!span.holds(call.span) || (!parts.empty() && call.span.begin < parts.back().end)) continue;
    const std::size_t share = work_in(outline, call.span);
    if (share > 0 && share < work) parts.push_back(call.span);
  }
  if (!parts.empty() || any_step(outline, span, is_attention)) return parts;
  for (std::size_t i = span.begin; i < span.end; ++i) {
    if (outline.steps[i].work > 0 && !is_control_flow(outline.steps[i]))
      parts.push_back({i, i + 1});
  }
  return parts;
}

/// Positions strictly within the layer: between its residual connections if it has several, as a
/// transformer's block does, and otherwise between the parts that do its work.
std::vector<std::size_t> cuts_within(const Outline& outline, const Residuals& residuals,
                                     Span layer) {
  std::vector<std::size_t> cuts = between_residuals(outline, residuals, layer);
  if (!cuts.empty()) return cuts;
  const std::vector<Span> parts = working_parts(outline, layer);
  for (std::size_t i = 1; i < parts.size(); ++i) {
    // What does not come from the part before, such as the norm of a parallel MLP, leads the next.
    const Span before = parts[i - 1];
    const std::vector<bool> follows = dependents_of(outline, before, parts[i].begin);
    std::size_t cut = parts[i].begin;
    while (cut > before.end && !follows[cut - 1 - before.begin]) --cut;
    cuts.push_back(cut);
  }
  return cuts;
}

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

/// One for each of the layers, which cover the steps in order and have those names.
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

std::vector<Span> spans_of(const Outline& outline, const Starts& starts) {
  std::vector<Span> spans = {{0, outline.steps.size()}};
  for (const auto& [begin, name] : starts) {
    if (begin == 0) continue;
    spans.back().end = begin;
    spans.push_back({begin, outline.steps.size()});
  }
  return spans;
}

std::string kind_of(const Outline& outline, const std::vector<Block>& blocks, Span layer) {
  if (blocks.empty()) {
    const bool leads = work_in(outline, {0, layer.end}) == 0;
    return leads && any_step(outline, layer, is_lookup) ? "embedding" : "other";
  }
  const bool in_block = std::ranges::any_of(blocks, [&](const Block& block) {
    return block.span.begin < layer.end && layer.begin < block.span.end;
  });
  if (in_block) return "block";
  // A branch or loop may hold more blocks, as it does after an early exit.
  if (any_step(outline, layer,
               [](const Step& step) { return is_control_flow(step) && step.work > 1; }))
    return "other";
  if (layer.begin >= blocks.back().span.end) return "head";
  const bool leads = layer.end <= blocks.front().span.begin;
  return leads || any_step(outline, layer, is_lookup) ? "embedding" : "other";
}

std::vector<std::string> modules_in(const Outline& outline, Span layer) {
  std::vector<std::string> modules;
  for (const std::size_t call : calls_within(outline, layer)) {
    const std::string& module = outline.calls[call].module;
    if (std::ranges::find(modules, module) == modules.end()) modules.push_back(module);
  }
  return modules;
}

/// For a layer that holds no whole module: its first weight, or else its first operator of note
/// and which of its kind that is, as in "linear_3".
std::string name_by_steps(const Outline& outline, Span layer) {
  if (layer.begin == 0 && layer.end == outline.steps.size()) return outline.calls.front().type;
  std::size_t chosen = layer.begin;
  while (chosen < layer.end && !is_substantial(outline, {chosen, chosen + 1})) ++chosen;
  if (chosen == layer.end) chosen = layer.begin;
  const Step& step = outline.steps[chosen];
  if (!step.weight.empty()) return step.weight;
  std::size_t number = 0;
  for (std::size_t i = 0; i <= chosen; ++i) number += outline.steps[i].op == step.op ? 1 : 0;
  return step.op + "_" + std::to_string(number);
}

std::string name_of(const Outline& outline, Span layer) {
  const std::vector<std::size_t> calls = calls_within(outline, layer);
  if (!calls.empty()) return outline.calls[calls.front()].module;
  // A guarded call's empty span lies just after its branch or loop.
  const auto guarded = std::ranges::find_if(outline.calls, [&](const Call& call) {
    return call.guarded && layer.begin < call.span.begin && call.span.begin <= layer.end;
  });
  return guarded != outline.calls.end() ? guarded->module : name_by_steps(outline, layer);
}

/// By the weights that its own operators read, so a tied weight counts where it is used.
std::string heaviest_in(const Outline& outline, Span layer) {
  std::map<std::string, std::uint64_t> bytes;
  std::string heaviest;
  std::uint64_t most = 0;
  for (std::size_t i = layer.begin; i < layer.end; ++i) {
    const Step& step = outline.steps[i];
    const std::string module = step.module.empty() ? owner_of(step.weight) : step.module;
    bytes[module] += step.weights_bytes;
    if (bytes[module] <= most) continue;
    most = bytes[module];
    heaviest = module;
  }
  return heaviest;
}

Starts with_sublayers(const Outline& outline, const Residuals& residuals, const BlockCuts& cuts) {
  Starts starts = cuts.starts;
  for (const Span& layer : spans_of(outline, cuts.starts)) {
    const std::string kind = kind_of(outline, cuts.blocks, layer);
    if (kind == "embedding" || kind == "head") continue;
    for (const std::size_t cut : cuts_within(outline, residuals, layer)) starts.emplace(cut, "");
  }
  return starts;
}

void drop_barred(const Outline& outline, Starts& starts, std::vector<std::string>& warnings) {
  std::map<std::string, std::vector<std::string>> skipped;  // by reason
  for (const Span& layer : spans_of(outline, starts)) {
    const Barrier* barrier = barrier_at(outline, layer.begin);
    if (barrier == nullptr) continue;
    skipped[barrier->reason].push_back(name_of(outline, layer));
    starts.erase(layer.begin);
  }
  for (const auto& [reason, names] : skipped) {
    warnings.push_back("no cut was made before " + name_list(names) + ": " + reason +
                       "; for more layers, change that or trace the model");
  }
}

/// The modules that might have been layers, had they not been in a branch or loop.
std::vector<std::string> guarded_modules(const Outline& outline, const std::vector<Block>& whole) {
  std::vector<std::string> names;
  for (const Call& call : outline.calls) {
    const Call& parent = outline.calls[call.parent];
    if (!call.guarded || parent.guarded || !call.has_weights) continue;
    const auto holds_it = [&](const Block& block) { return block.span.holds(parent.span); };
    if (std::ranges::none_of(whole, holds_it)) names.push_back(call.module);
  }
  return names;
}

/// The blocks that have all the cuts within them that the granularity calls for.
std::vector<Block> finished_blocks(std::vector<Block> blocks, Granularity granularity,
                                   const Starts& starts) {
  if (granularity == Granularity::block) return blocks;
  std::erase_if(blocks, [&](const Block& block) {
    return starts.upper_bound(block.span.begin) == starts.lower_bound(block.span.end);
  });
  return blocks;
}

/// The blocks that PyTorch's fast path has turned into one operator each.
std::vector<std::string> fused_blocks(const Outline& outline, const std::vector<Block>& blocks) {
  std::vector<std::string> names;
  const auto fused = [](const Step& step) { return step.op == fused_encoder_layer; };
  for (const Block& block : blocks) {
    if (any_step(outline, block.span, fused))
      names.push_back(block.module.empty() ? name_of(outline, block.span) : block.module);
  }
  return names;
}

Starts automatic_cuts(const Outline& outline, const Residuals& residuals, const BlockCuts& cuts,
                      Granularity granularity, std::vector<std::string>& warnings) {
  const bool fine = granularity == Granularity::sublayer;
  Starts starts = fine ? with_sublayers(outline, residuals, cuts) : cuts.starts;
  const std::vector<std::string> guarded =
      guarded_modules(outline, finished_blocks(cuts.blocks, granularity, starts));
  if (!guarded.empty()) {
    warnings.push_back(
        "no cut was made before " + name_list(guarded) +
        ": a branch or loop stays in one layer if it depends on an argument, a shape or changing "
        "state, or repeats hundreds of times; for more layers, trace the model");
  }
  const std::vector<std::string> fused = fused_blocks(outline, cuts.blocks);
  if (fine && !fused.empty()) {
    warnings.push_back("no cut was made inside " + name_list(fused) +
                       ": each runs as one fused operator; call "
                       "torch.backends.mha.set_fastpath_enabled(False) before tracing");
  }
  drop_barred(outline, starts, warnings);
  return starts;
}

}  // namespace

Granularity granularity_of(const std::string& name, bool has_named_cuts) {
  if (name.empty()) return has_named_cuts ? Granularity::none : Granularity::block;
  if (name == "block") return Granularity::block;
  if (name == "sublayer") return Granularity::sublayer;
  throw Error("there is no granularity '" + name + "'; use block or sublayer");
}

CutPlan choose_layers(const Outline& outline, Granularity granularity, const Starts& named) {
  const Residuals residuals = find_residuals(outline);
  const BlockCuts cuts = cut_at_blocks(outline, residuals);
  CutPlan plan;
  Starts starts;
  if (granularity != Granularity::none) {
    starts = automatic_cuts(outline, residuals, cuts, granularity, plan.warnings);
  }
  for (const auto& [begin, name] : named) starts[begin] = name;

  const std::vector<Span> spans = spans_of(outline, starts);
  std::vector<std::string> names;
  for (const Span& layer : spans) {
    const std::string& given = starts[layer.begin];
    names.push_back(given.empty() ? name_of(outline, layer) : given);
  }
  const std::vector<Structure> structure = find_structure(outline, cuts.blocks, spans, names);
  for (std::size_t i = 0; i < spans.size(); ++i) {
    plan.layers.push_back({.name = names[i],
                           .kind = kind_of(outline, cuts.blocks, spans[i]),
                           .modules = modules_in(outline, spans[i]),
                           .begin = spans[i].begin,
                           .structure = structure[i],
                           .heaviest_module = heaviest_in(outline, spans[i])});
  }
  return plan;
}

namespace {

constexpr std::size_t suggestions = 3;

void require_module(const Outline& outline, const std::string& name) {
  if (std::ranges::find(outline.modules, name) != outline.modules.end()) return;
  const std::string problem = "the model has no module '" + name + "'";
  if (outline.modules.empty()) {
    throw Error(problem + ", nor any other; if it is frozen, split it before freezing");
  }
  // A name that lacks only its outer modules is many edits away, yet surely the one meant.
  std::vector<std::string> candidates = outline.modules;
  std::erase_if(candidates, [&](const std::string& other) { return !other.ends_with("." + name); });
  throw Error(
      problem + "; the nearest names are " +
      join(nearest(name, candidates.empty() ? outline.modules : candidates, suggestions), ", "));
}

/// A container is never called itself, so its first member to run stands for it.
std::vector<Call> calls_of(const Outline& outline, const std::string& name) {
  std::vector<Call> calls;
  std::ranges::copy_if(outline.calls, std::back_inserter(calls),
                       [&](const Call& call) { return call.module == name && !call.implied; });
  if (!calls.empty()) return calls;
  const std::string prefix = name + ".";
  const auto member = std::ranges::find_if(
      outline.calls, [&](const Call& call) { return call.module.starts_with(prefix); });
  if (member != outline.calls.end()) calls.push_back(*member);
  return calls;
}

struct Attempt {
  std::vector<std::size_t> positions;
  std::string obstacle;
};

Attempt try_cut(const Outline& outline, const std::string& name) {
  std::vector<Call> calls = calls_of(outline, name);
  if (calls.empty()) return {.obstacle = "forward never calls it"};
  std::erase_if(calls, [](const Call& call) { return call.guarded; });
  if (calls.empty()) {
    return {.obstacle =
                "it runs inside a branch or loop that depends on an argument, a shape or changing "
                "state, or repeats hundreds of times"};
  }
  std::erase_if(calls, [&](const Call& call) { return call.span.begin == outline.steps.size(); });
  if (calls.empty()) return {.obstacle = "the output needs nothing that is computed from there on"};
  Attempt attempt;
  for (const Call& call : calls) {
    const Barrier* barrier = barrier_at(outline, call.span.begin);
    if (barrier != nullptr) return {.obstacle = barrier->reason};
    attempt.positions.push_back(call.span.begin);
  }
  return attempt;
}

Error refusal(const std::string& name, const std::string& obstacle) {
  return Error{"cannot cut before " + name + ": " + obstacle + "; choose another module"};
}

}  // namespace

Starts cut_at_names(const Outline& outline, const std::vector<std::string>& names) {
  Starts starts;
  for (const std::string& name : names) {
    require_module(outline, name);
    const Attempt attempt = try_cut(outline, name);
    if (!attempt.obstacle.empty()) throw refusal(name, attempt.obstacle);
    for (const std::size_t position : attempt.positions) starts.emplace(position, name);
  }
  return starts;
}

std::string obstacle_before(const Outline& outline, const std::string& module) {
  return try_cut(outline, module).obstacle;
}

}  // namespace shardprof
