#include "worker/split/cuts/blocks.hpp"

#include <algorithm>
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

}  // namespace shardprof
