#include "worker/split/cuts/cuts.hpp"

#include <algorithm>

#include "worker/split/cuts/block_cuts.hpp"
#include "worker/split/cuts/structure.hpp"
#include "worker/split/cuts/sublayer_cuts.hpp"
#include "worker/split/name_list.hpp"

namespace shardprof {
namespace {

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
                           .structure = structure[i]});
  }
  return plan;
}

}  // namespace shardprof
