#include "worker/split/cuts/residuals.hpp"

#include <algorithm>

namespace shardprof {
namespace {

enum class Reach { none, plain, worked };

/// Whether `result` comes from `source` by way of some work.
bool is_worked_from(const Outline& outline, std::size_t source, std::size_t result) {
  const std::size_t begin = outline.flows[source].from;
  const std::size_t end = outline.flows[result].from;
  if (begin >= end) return false;
  std::vector<Reach> reach(end - begin);
  for (std::size_t i = begin; i < end; ++i) {
    const Step& step = outline.steps[i];
    Reach& here = reach[i - begin];
    for (const std::size_t flow : step.reads) {
      const std::size_t from = outline.flows[flow].from;
      // A mask or bias that every block adds also reaches later sums, but only through sums.
      if (flow == source && step.op != "add") here = std::max(here, Reach::plain);
      if (from > begin) here = std::max(here, reach[from - 1 - begin]);
    }
    if (here != Reach::none && step.work > 0) here = Reach::worked;
  }
  return reach.back() == Reach::worked;
}

}  // namespace

Residuals find_residuals(const Outline& outline) {
  Residuals residuals;
  for (std::size_t i = 0; i < outline.steps.size(); ++i) {
    const Step& step = outline.steps[i];
    if (step.op != "add" || step.reads.size() != 2) continue;
    const auto [source, result] = std::ranges::minmax(
        step.reads, {}, [&](std::size_t flow) { return outline.flows[flow].from; });
    if (!is_worked_from(outline, source, result)) continue;
    // A cast that changes nothing returns its argument, which a trace then takes for its result.
    std::size_t begin = outline.flows[source].from;
    while (begin > 0 && outline.steps[begin - 1].op == "to") --begin;
    residuals.push_back({begin, i + 1});
  }
  return residuals;
}

std::size_t start_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                                std::size_t floor) {
  const auto found = std::ranges::find_if(residuals, [&](const Span& residual) {
    return floor <= residual.begin && residual.begin <= part.begin && part.begin < residual.end &&
           !is_substantial(outline, {residual.begin, part.begin});
  });
  return found == residuals.end() ? part.begin : found->begin;
}

std::size_t end_with_residual(const Outline& outline, const Residuals& residuals, Span part,
                              std::size_t ceiling) {
  const auto found = std::ranges::find_if(residuals, [&](const Span& residual) {
    return residual.begin < part.end && part.end <= residual.end && residual.end <= ceiling &&
           !is_substantial(outline, {part.end, residual.end});
  });
  return found == residuals.end() ? part.end : found->end;
}

}  // namespace shardprof
