#include "worker/split/cuts/narrow_cuts.hpp"

#include <algorithm>
#include <optional>

namespace shardprof {
namespace {

/// A value that outlives this much work, such as a mask or a U-Net's skip, crosses every cut nearby
/// and so favours none.
constexpr std::size_t longest_local_life = 6;
/// The same for a value that ends in a sum, as a residual connection does.
constexpr std::size_t longest_residual = 12;
/// A part with more work than this is cut even if several values must cross.
constexpr std::size_t most_work_in_a_part = 16;
constexpr std::size_t most_steps_without_work = 12;
/// Each layer costs a process, and a plan gains little from more choices than this.
constexpr std::size_t most_parts = 128;
/// A place is too wide if others this near, on both sides, are narrower by more than this factor.
constexpr std::size_t neighbourhood = 2;
constexpr std::uint64_t width_tolerance = 2;

/// What would cross a cut.
struct Place {
  std::size_t position = 0;
  std::size_t local_values = 0;
  std::uint64_t size = 0;
};
using Places = std::vector<Place>;

Places survey(const Outline& outline) {
  Places places(outline.steps.size() + 1);
  for (std::size_t i = 0; i < places.size(); ++i) places[i].position = i;
  for (const Flow& flow : outline.flows) {
    if (flow.readers.empty()) continue;
    // An argument is in nobody's way until it is first used.
    const std::size_t in_use = flow.from == 0 ? flow.readers.front() + 1 : flow.from;
    const std::size_t last = flow.readers.back();
    const bool summed = last < outline.steps.size() && outline.steps[last].op == "add";
    const bool local =
        work_in(outline, {in_use, last}) <= (summed ? longest_residual : longest_local_life);
    for (std::size_t i = flow.from; i <= last; ++i) {
      places[i].size += flow.size;
      if (local && i >= in_use) ++places[i].local_values;
    }
  }
  return places;
}

/// The best place in (after, until]. Of equals the last, which leaves an activation with the
/// operator before it.
std::optional<Place> best_between(const Outline& outline, const Residuals& residuals,
                                  const Places& places, std::size_t after, std::size_t until) {
  std::optional<Place> best;
  for (std::size_t i = after + 1; i <= until; ++i) {
    if (barrier_at(outline, i) != nullptr) continue;
    const Place& place = places[i];
    const auto starts_here = [&](const Span& residual) { return residual.begin == i; };
    // The masks that a first block needs are often made only after its input.
    if (std::ranges::any_of(residuals, starts_here)) return Place{i, 1, place.size};
    const auto cost = [](const Place& of) {
      return std::pair(std::max<std::size_t>(of.local_values, 1), of.size);
    };
    if (!best || cost(place) <= cost(*best)) best = place;
  }
  return best;
}

/// The best place between each two operators that do work.
Places candidates_in(const Outline& outline, const Residuals& residuals, const Places& places,
                     Span span) {
  const bool any_work = is_substantial(outline, span);
  Places candidates;
  std::optional<std::size_t> previous;
  for (std::size_t i = span.begin; i < span.end; ++i) {
    if (any_work && !is_substantial(outline, {i, i + 1})) continue;
    // Further embeddings and rotary tables belong with the first embedding.
    const bool prepares = previous && is_lookup(outline.steps[*previous]) &&
                          !feeds(outline, {span.begin, *previous + 1}, {i, i + 1});
    if (previous && !prepares) {
      if (const auto best = best_between(outline, residuals, places, *previous, i)) {
        candidates.push_back(*best);
      }
    }
    previous = i;
  }
  return candidates;
}

/// `waists` begins and ends with the span's own ends, which are not in the result.
Places without_bulges(const Places& waists) {
  Places kept;
  for (std::size_t i = 1; i + 1 < waists.size(); ++i) {
    const auto has_narrower = [&](std::size_t begin, std::size_t end) {
      for (std::size_t other = begin; other < end; ++other) {
        if (waists[other].size * width_tolerance < waists[i].size) return true;
      }
      return false;
    };
    if (!has_narrower(i - std::min(i, neighbourhood), i) ||
        !has_narrower(i + 1, std::min(i + 1 + neighbourhood, waists.size()))) {
      kept.push_back(waists[i]);
    }
  }
  if (kept.empty() && waists.size() > 2) {
    kept.push_back(
        *std::ranges::min_element(waists.begin() + 1, waists.end() - 1, {}, &Place::size));
  }
  return kept;
}

/// Adds the span, halved at its narrowest candidates until the parts are small enough.
void add_parts(const Outline& outline, const Places& candidates, Span span,
               std::vector<Span>& parts) {
  const bool large = is_substantial(outline, {0, outline.steps.size()})
                         ? work_in(outline, span) > most_work_in_a_part
                         : span.end - span.begin > most_steps_without_work;
  // Near an end, a cut would leave nearly all that there was.
  const std::size_t margin = (span.end - span.begin) / 4;
  std::optional<Place> best;
  for (const Place& place : candidates) {
    const bool central = span.begin + margin < place.position && place.position + margin < span.end;
    if (large && central && (!best || place.size < best->size)) best = place;
  }
  if (!best) {
    parts.push_back(span);
    return;
  }
  add_parts(outline, candidates, {span.begin, best->position}, parts);
  add_parts(outline, candidates, {best->position, span.end}, parts);
}

std::vector<Span> join_attention_to_mlp(const Outline& outline, const Residuals& residuals,
                                        const std::vector<Span>& parts) {
  const auto is_residual = [&](Span part) {
    return std::ranges::any_of(residuals, [&](const Span& inner) { return part.holds(inner); });
  };
  std::vector<Span> joined;
  std::size_t attentions = 0;  // in a row, at the end of `joined`
  for (const Span& part : parts) {
    const bool attends = is_residual(part) && any_step(outline, part, is_attention);
    // A decoder's block attends twice.
    if (attentions > 0 && is_residual(part) && (!attends || attentions < 2)) {
      joined.back().end = part.end;
    } else {
      joined.push_back(part);
      attentions = 0;
    }
    attentions = attends ? attentions + 1 : 0;
  }
  return joined;
}

std::vector<Span> thin_out(const std::vector<Span>& parts) {
  const std::size_t group = (parts.size() + most_parts - 1) / most_parts;
  std::vector<Span> fewer;
  for (std::size_t i = 0; i < parts.size(); i += group) {
    fewer.push_back({parts[i].begin, parts[std::min(i + group, parts.size()) - 1].end});
  }
  return fewer;
}

}  // namespace

std::vector<Span> divide_where_narrow(const Outline& outline, const Residuals& residuals,
                                      Span span) {
  const Places places = survey(outline);
  const Places candidates = candidates_in(outline, residuals, places, span);
  Places waists = {places[span.begin]};
  if (is_substantial(outline, span)) {
    std::ranges::copy_if(candidates, std::back_inserter(waists),
                         [](const Place& place) { return place.local_values <= 1; });
  }
  waists.push_back(places[span.end]);

  std::vector<Span> parts;
  std::size_t begin = span.begin;
  for (const Place& cut : without_bulges(waists)) {
    add_parts(outline, candidates, {begin, cut.position}, parts);
    begin = cut.position;
  }
  add_parts(outline, candidates, {begin, span.end}, parts);
  return thin_out(join_attention_to_mlp(outline, residuals, parts));
}

}  // namespace shardprof
