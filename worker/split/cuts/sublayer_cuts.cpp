#include "worker/split/cuts/sublayer_cuts.hpp"

namespace shardprof {
namespace {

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

}  // namespace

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

}  // namespace shardprof
