#include "worker/runtimes/cuts/blocks.hpp"

#include <algorithm>
#include <optional>
#include <set>

namespace shardprof {
namespace {

using Indices = std::vector<std::size_t>;
using OpCounts = std::map<std::string, std::size_t>;

/// The share of operators that two modules must have in common. One class needs few, as its first
/// instance often has extras, but a wrapper class around attention and around an MLP has fewer.
constexpr double likeness_in_one_class = 0.45;
constexpr double likeness_without_class = 0.6;
/// How much of a stage's work its blocks do at least, if more than one operator is left over.
constexpr double stage_coverage = 0.6;

/// PyTorch's own containers, and the classes that torch.fx and torch.export give to every module.
bool has_telling_class(const Call& call) {
  static const std::set<std::string> generic = {"", "Sequential", "Module", "GraphModule"};
  return !generic.contains(call.type) && !call.type.starts_with("InterpreterModule");
}

OpCounts count_ops(const Outline& outline, Span span) {
  OpCounts counts;
  for (std::size_t i = span.begin; i < span.end; ++i) ++counts[outline.steps[i].op];
  return counts;
}

double likeness(const Outline& outline, Span a, Span b) {
  OpCounts others = count_ops(outline, b);
  std::size_t common = 0;
  for (const auto& [op, count] : count_ops(outline, a)) common += std::min(count, others[op]);
  const std::size_t all = (a.end - a.begin) + (b.end - b.begin) - common;
  return static_cast<double>(common) / static_cast<double>(all);
}

bool in_one_list(const Call& a, const Call& b) {
  return is_numbered(a.module) && is_numbered(b.module) && owner_of(a.module) == owner_of(b.module);
}

class RepeatFinder {
 public:
  RepeatFinder(const Outline& outline, const Residuals& residuals, std::size_t least_work)
      : outline_(outline), residuals_(residuals), least_work_(least_work) {}

  Indices blocks_in(std::size_t parent) const {
    Indices children = children_of(outline_, parent);
    std::erase_if(children, [&](std::size_t child) { return work_of(child) < least_work_; });
    const std::set<std::size_t> repeated = repeated_among(children);
    Indices blocks;
    for (const std::size_t child : children) {
      const Indices inner = blocks_in(child);
      const bool listed_with_repeats =
          in_module_list(call(child)) && std::ranges::any_of(repeated, [&](std::size_t other) {
            return in_one_list(call(child), call(other));
          });
      const bool unit = repeated.contains(child) || listed_with_repeats || is_only_member(child);
      if (unit && !is_stage(child, inner)) {
        blocks.push_back(child);
      } else {
        blocks.insert(blocks.end(), inner.begin(), inner.end());
      }
    }
    return blocks;
  }

 private:
  const Call& call(std::size_t index) const { return outline_.calls[index]; }
  std::size_t work_of(std::size_t index) const { return work_in(outline_, call(index).span); }

  /// Unlike a `Sequential`, such a list is not called, and it seldom holds a stem or a head.
  bool in_module_list(const Call& member) const {
    return is_numbered(member.module) && owner_of(member.module) != call(member.parent).module;
  }

  /// A list of one is how a model of depth one looks.
  bool is_only_member(std::size_t index) const {
    const std::string& module = call(index).module;
    if (!is_numbered(module) || work_of(index) < 2) return false;
    return std::ranges::none_of(outline_.modules, [&](const std::string& other) {
      return other != module && owner_of(other) == owner_of(module);
    });
  }

  bool alike(std::size_t first, std::size_t second) const {
    const Call& a = call(first);
    const Call& b = call(second);
    if (a.module == b.module) return true;
    // Any model has several lone linear layers or convolutions.
    const bool lone_operator = work_of(first) == 1 && children_of(outline_, first).empty();
    if (lone_operator && !(in_module_list(a) && in_one_list(a, b))) {
      return false;
    }
    const bool telling = has_telling_class(a) || has_telling_class(b);
    if (telling && a.type != b.type) return false;
    return likeness(outline_, a.span, b.span) >=
           (telling ? likeness_in_one_class : likeness_without_class);
  }

  std::set<std::size_t> repeated_among(const Indices& siblings) const {
    std::set<std::size_t> repeated;
    for (auto first = siblings.begin(); first != siblings.end(); ++first) {
      const auto next = std::find_if(first + 1, siblings.end(), [&](std::size_t later) {
        return alike(*first, later) && feeds(outline_, call(*first).span, call(later).span);
      });
      if (next != siblings.end()) repeated.insert({*first, *next});
    }
    return repeated;
  }

  bool is_stage(std::size_t index, const Indices& inner) const {
    if (inner.empty()) return false;
    const Call& first = call(inner.front());
    const Call& last = call(inner.back());
    // Two similar parts are common within a block: self- and cross-attention, say.
    const bool many = inner.size() > 2;
    const bool bypassed = std::ranges::any_of(residuals_, [&](const Span& residual) {
      return call(index).span.holds(residual) && residual.begin <= first.span.begin &&
             residual.end > last.span.end;
    });
    if (bypassed && !many) return false;

    std::size_t covered = 0;
    for (const std::size_t block : inner) covered += work_of(block);
    const std::size_t work = work_of(index);
    if (work - covered <= 1) return true;  // what is left only downsamples
    const bool listed = inner.size() == 2 && in_one_list(first, last) && has_telling_class(first);
    return (many || listed) &&
           static_cast<double>(covered) >= stage_coverage * static_cast<double>(work);
  }

  const Outline& outline_;
  const Residuals& residuals_;
  std::size_t least_work_;
};

bool is_whole_model(const Outline& outline, Span span) {
  return !is_substantial(outline, {0, span.begin}) &&
         !is_substantial(outline, {span.end, outline.steps.size()});
}

/// The outermost modules within `parent` that have a residual connection of their own.
void add_residual_modules(const Outline& outline, const Residuals& residuals, std::size_t parent,
                          Indices& found) {
  for (const std::size_t child : children_of(outline, parent)) {
    const Span span = outline.calls[child].span;
    const Indices parts = children_of(outline, child);
    const bool own = std::ranges::any_of(residuals, [&](const Span& residual) {
      return span.holds(residual) && std::ranges::none_of(parts, [&](std::size_t part) {
               return outline.calls[part].span.holds(residual);
             });
    });
    if (own && !is_whole_model(outline, span)) {
      found.push_back(child);
    } else {
      add_residual_modules(outline, residuals, child, found);
    }
  }
}

/// Adds the instances of the blocks' classes that stand alone, as the middle of a U-Net does.
void add_strays(const Outline& outline, Indices& blocks) {
  std::set<std::string> classes;
  for (const std::size_t block : blocks) {
    const Call& call = outline.calls[block];
    if (has_telling_class(call) && work_in(outline, call.span) > 1) classes.insert(call.type);
  }
  for (std::size_t i = 1; i < outline.calls.size(); ++i) {
    const Call& call = outline.calls[i];
    if (!classes.contains(call.type) || work_in(outline, call.span) == 0) continue;
    const bool overlaps = std::ranges::any_of(blocks, [&](std::size_t block) {
      return outline.calls[block].span.holds(call.span) ||
             call.span.holds(outline.calls[block].span);
    });
    if (!overlaps) blocks.push_back(i);
  }
  std::ranges::sort(blocks);
}

}  // namespace

std::vector<Block> find_blocks(const Outline& outline, const Residuals& residuals) {
  // Units such as convolution, norm and activation repeat within most blocks, so they come last.
  Indices found = RepeatFinder(outline, residuals, 2).blocks_in(0);
  if (found.size() == 1 && is_whole_model(outline, outline.calls[found[0]].span)) found.clear();
  if (found.empty()) add_residual_modules(outline, residuals, 0, found);
  if (found.empty()) found = RepeatFinder(outline, residuals, 1).blocks_in(0);
  if (found.size() == 1 && is_whole_model(outline, outline.calls[found[0]].span)) found.clear();
  add_strays(outline, found);

  std::vector<Block> blocks;
  blocks.reserve(found.size());
  for (const std::size_t index : found) {
    blocks.push_back({outline.calls[index].span, outline.calls[index].module});
  }
  return blocks;
}

namespace {

// Cuts code that has no modules, such as a frozen model, where little data crosses.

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
struct Crossing {
  std::size_t position = 0;
  std::size_t local_values = 0;
  std::uint64_t size = 0;
};
using Crossings = std::vector<Crossing>;

Crossings survey(const Outline& outline) {
  Crossings crossings(outline.steps.size() + 1);
  for (std::size_t i = 0; i < crossings.size(); ++i) crossings[i].position = i;
  for (const Flow& flow : outline.flows) {
    if (flow.readers.empty()) continue;
    // An argument is in nobody's way until it is first used.
    const std::size_t in_use = flow.from == 0 ? flow.readers.front() + 1 : flow.from;
    const std::size_t last = flow.readers.back();
    const bool summed = last < outline.steps.size() && outline.steps[last].op == "add";
    const bool local =
        work_in(outline, {in_use, last}) <= (summed ? longest_residual : longest_local_life);
    for (std::size_t i = flow.from; i <= last; ++i) {
      crossings[i].size += flow.size;
      if (local && i >= in_use) ++crossings[i].local_values;
    }
  }
  return crossings;
}

/// The best place in (after, until]. Of equals the last, which leaves an activation with the
/// operator before it.
std::optional<Crossing> best_between(const Outline& outline, const Residuals& residuals,
                                     const Crossings& crossings, std::size_t after,
                                     std::size_t until) {
  std::optional<Crossing> best;
  for (std::size_t i = after + 1; i <= until; ++i) {
    if (barrier_at(outline, i) != nullptr) continue;
    const Crossing& crossing = crossings[i];
    const auto starts_here = [&](const Span& residual) { return residual.begin == i; };
    // The masks that a first block needs are often made only after its input.
    if (std::ranges::any_of(residuals, starts_here)) return Crossing{i, 1, crossing.size};
    const auto cost = [](const Crossing& of) {
      return std::pair(std::max<std::size_t>(of.local_values, 1), of.size);
    };
    if (!best || cost(crossing) <= cost(*best)) best = crossing;
  }
  return best;
}

/// The best place between each two operators that do work.
Crossings candidates_in(const Outline& outline, const Residuals& residuals,
                        const Crossings& crossings, Span span) {
  const bool any_work = is_substantial(outline, span);
  Crossings candidates;
  std::optional<std::size_t> previous;
  for (std::size_t i = span.begin; i < span.end; ++i) {
    if (any_work && !is_substantial(outline, {i, i + 1})) continue;
    // Further embeddings and rotary tables belong with the first embedding.
    const bool prepares = previous && is_lookup(outline.steps[*previous]) &&
                          !feeds(outline, {span.begin, *previous + 1}, {i, i + 1});
    if (previous && !prepares) {
      if (const auto best = best_between(outline, residuals, crossings, *previous, i)) {
        candidates.push_back(*best);
      }
    }
    previous = i;
  }
  return candidates;
}

/// `waists` begins and ends with the span's own ends, which are not in the result.
Crossings without_bulges(const Crossings& waists) {
  Crossings kept;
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
        *std::ranges::min_element(waists.begin() + 1, waists.end() - 1, {}, &Crossing::size));
  }
  return kept;
}

/// Adds the span, halved at its narrowest candidates until the parts are small enough.
void add_parts(const Outline& outline, const Crossings& candidates, Span span,
               std::vector<Span>& parts) {
  const bool large = is_substantial(outline, {0, outline.steps.size()})
                         ? work_in(outline, span) > most_work_in_a_part
                         : span.end - span.begin > most_steps_without_work;
  // Near an end, a cut would leave nearly all that there was.
  const std::size_t margin = (span.end - span.begin) / 4;
  std::optional<Crossing> best;
  for (const Crossing& crossing : candidates) {
    const bool central =
        span.begin + margin < crossing.position && crossing.position + margin < span.end;
    if (large && central && (!best || crossing.size < best->size)) best = crossing;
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

/// Divides the span into parts, in order. None starts within a barrier, and each does some work if
/// the span does any. A transformer's attention stays with its MLP.
std::vector<Span> divide_where_narrow(const Outline& outline, const Residuals& residuals,
                                      Span span) {
  const Crossings crossings = survey(outline);
  const Crossings candidates = candidates_in(outline, residuals, crossings, span);
  Crossings waists = {crossings[span.begin]};
  if (is_substantial(outline, span)) {
    std::ranges::copy_if(candidates, std::back_inserter(waists),
                         [](const Crossing& crossing) { return crossing.local_values <= 1; });
  }
  waists.push_back(crossings[span.end]);

  std::vector<Span> parts;
  std::size_t begin = span.begin;
  for (const Crossing& cut : without_bulges(waists)) {
    add_parts(outline, candidates, {begin, cut.position}, parts);
    begin = cut.position;
  }
  add_parts(outline, candidates, {begin, span.end}, parts);
  return thin_out(join_attention_to_mlp(outline, residuals, parts));
}

/// A module with no more work than an MLP stays whole.
constexpr std::size_t most_work_in_a_unit = 2;
/// One without submodules does if it has no more than a transformer's block.
constexpr std::size_t most_work_in_a_leaf = 9;
/// A stem or a head is divided only if it has more work than this, and than two blocks.
constexpr std::size_t most_work_in_a_stem = 4;

class BlockCutter {
 public:
  BlockCutter(const Outline& outline, const Residuals& residuals)
      : outline_(outline), residuals_(residuals) {}

  BlockCuts run() && {
    result_.blocks = find_blocks(outline_, residuals_);
    std::size_t top = 0;
    if (result_.blocks.empty()) {
      for (Indices only = children_of(outline_, top); only.size() == 1 && does_most_work(only, top);
           only = children_of(outline_, top)) {
        top = only.front();
      }
      if (!is_sequential(top)) cut_within(top);
    } else {
      cut_around_blocks();
    }
    if (is_sequential(top)) cut_before(children_of(outline_, top));
    return std::move(result_);
  }

 private:
  Span span_of(std::size_t call) const { return outline_.calls[call].span; }

  bool does_most_work(const Indices& children, std::size_t parent) const {
    std::size_t work = 0;
    for (const std::size_t child : children) work += work_in(outline_, span_of(child));
    return !children.empty() && 2 * work >= work_in(outline_, span_of(parent));
  }

  /// A subclass or an exported model has another class, but still only calls numbered children.
  bool is_sequential(std::size_t index) const {
    const Call& call = outline_.calls[index];
    const Indices children = children_of(outline_, index);
    std::size_t next = call.span.begin;
    for (const std::size_t child : children) {
      const std::string& module = outline_.calls[child].module;
      const bool member = is_numbered(module) && owner_of(module) == call.module;
      if ((!member && call.type != "Sequential") || span_of(child).begin != next) return false;
      next = span_of(child).end;
    }
    return !children.empty() && next == call.span.end;
  }

  /// What precedes the first call only prepares its arguments, unless it does work itself.
  void cut_before(const Indices& calls) {
    for (std::size_t i = 0; i < calls.size(); ++i) {
      const Call& call = outline_.calls[calls[i]];
      const std::size_t floor = i > 0 ? span_of(calls[i - 1]).end : layer_start(call.span.begin);
      if (i == 0 && !is_substantial(outline_, {floor, call.span.begin})) continue;
      result_.starts.emplace(start_with_residual(outline_, residuals_, call.span, floor), "");
    }
  }

  std::size_t layer_start(std::size_t position) const {
    const auto next = result_.starts.upper_bound(position);
    return next == result_.starts.begin() ? 0 : std::prev(next)->first;
  }

  Indices substantial(Indices calls) const {
    std::erase_if(calls,
                  [&](std::size_t call) { return !is_substantial(outline_, span_of(call)); });
    return calls;
  }

  /// Its parts run one into the next, so that a cut between them is as good as one around it.
  bool is_chain(std::size_t call) const {
    const Indices parts = substantial(children_of(outline_, call));
    if (parts.empty()) return work_in(outline_, span_of(call)) > most_work_in_a_leaf;
    const auto side_by_side = [&](std::size_t a, std::size_t b) {
      return work_in(outline_, span_of(b)) > 0 && !feeds(outline_, span_of(a), span_of(b));
    };
    return std::ranges::adjacent_find(parts, side_by_side) == parts.end();
  }

  void cut_at_parts(const Indices& parts, std::size_t most_work) {
    cut_before(parts);
    for (const std::size_t part : parts) {
      if (work_in(outline_, span_of(part)) > most_work && is_chain(part)) cut_within(part);
    }
  }

  void cut_within(std::size_t call) {
    const Indices children = children_of(outline_, call);
    if (!does_most_work(children, call)) {
      cut_where_narrow(span_of(call));
      return;
    }
    // Norms and activations stay with the module before them, if that leaves anything to cut.
    const Indices parts = substantial(children);
    const bool few = parts.size() < 2 && work_in(outline_, span_of(call)) <= most_work_in_a_unit;
    cut_at_parts(few ? children : parts, most_work_in_a_unit);
  }

  void cut_where_narrow(Span span) {
    const bool whole_model = work_in(outline_, span) == work_in(outline_, span_of(0));
    const auto joins = [](const Step& step) { return step.op == "add" && step.reads.size() > 1; };
    for (const Span& part : divide_where_narrow(outline_, residuals_, span)) {
      if (part.begin > span.begin) result_.starts.emplace(part.begin, "");
      if (whole_model && work_in(outline_, part) > 1 && any_step(outline_, part, joins)) {
        result_.blocks.push_back({.span = part});
      }
    }
  }

  void cut_around_blocks() {
    const std::vector<Block> blocks = result_.blocks;
    const std::size_t steps = outline_.steps.size();
    std::size_t work = 0;
    for (const Block& block : blocks) work += work_in(outline_, block.span);
    const std::size_t most_work = std::max(most_work_in_a_stem, 2 * work / blocks.size());

    std::size_t end = 0;  // of the layer for the block before
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      std::size_t begin = start_with_residual(outline_, residuals_, blocks[i].span, end);
      if (i == 0 && !deserves_a_layer({0, begin})) begin = 0;
      if (i > 0) cut_between_blocks({end, begin});
      divide_if_large({end, begin}, most_work);
      result_.starts[begin] = blocks[i].module;
      end = end_with_residual(outline_, residuals_, blocks[i].span,
                              i + 1 < blocks.size() ? blocks[i + 1].span.begin : steps);
    }
    if (deserves_a_layer({end, steps})) result_.starts.emplace(end, "");
    divide_if_large({end, steps}, most_work);
  }

  bool deserves_a_layer(Span span) const {
    return has_weights(outline_, span) || is_substantial(outline_, span) ||
           !calls_within(outline_, span).empty();
  }

  /// Pooling and other glue stays with the block before, so the layer starts at the first weights.
  void cut_between_blocks(Span gap) {
    if (!is_substantial(outline_, gap)) return;
    std::size_t begin = gap.begin;
    while (!outline_.steps[begin].has_weights && outline_.steps[begin].work == 0 &&
           !is_lookup(outline_.steps[begin])) {
      ++begin;
    }
    for (const std::size_t call : calls_within(outline_, gap)) {
      if (span_of(call).holds({begin, begin + 1})) begin = span_of(call).begin;
    }
    result_.starts.emplace(begin, "");
    // An encoder's last norm and a decoder's embedding have little to do with each other.
    for (const Call& next : outline_.calls) {
      if (begin < next.span.begin && next.span.end > gap.end &&
          is_substantial(outline_, {next.span.begin, gap.end})) {
        result_.starts.emplace(next.span.begin, "");
        return;
      }
    }
  }

  void divide_if_large(Span gap, std::size_t most_work) {
    if (work_in(outline_, gap) <= most_work) return;
    cut_at_parts(substantial(calls_within(outline_, gap)), most_work);
  }

  const Outline& outline_;
  const Residuals& residuals_;
  BlockCuts result_;
};

}  // namespace

BlockCuts cut_at_blocks(const Outline& outline, const Residuals& residuals) {
  return BlockCutter(outline, residuals).run();
}

}  // namespace shardprof
