#include "worker/split/cuts/block_cuts.hpp"

#include <algorithm>

#include "worker/split/cuts/narrow_cuts.hpp"

namespace shardprof {
namespace {

using Indices = std::vector<std::size_t>;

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
