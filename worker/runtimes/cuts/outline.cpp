#include "worker/runtimes/cuts/outline.hpp"

#include <algorithm>

namespace shardprof {
namespace {

/// The innermost numbered module strictly between the two, or nothing.
std::string member_between(const std::string& caller, const std::string& callee) {
  if (!caller.empty() && !callee.starts_with(caller + ".")) return "";
  for (std::string path = owner_of(callee); path.size() > caller.size(); path = owner_of(path)) {
    if (is_numbered(path)) return path;
  }
  return "";
}

enum class Dependence { none, plain, worked };

/// Whether `result` comes from `source` by way of some work.
bool is_worked_from(const Outline& outline, std::size_t source, std::size_t result) {
  const std::size_t begin = outline.flows[source].from;
  const std::size_t end = outline.flows[result].from;
  if (begin >= end) return false;
  std::vector<Dependence> reach(end - begin);
  for (std::size_t i = begin; i < end; ++i) {
    const Step& step = outline.steps[i];
    Dependence& here = reach[i - begin];
    for (const std::size_t flow : step.reads) {
      const std::size_t from = outline.flows[flow].from;
      // A mask or bias that every block adds also reaches later sums, but only through sums.
      if (flow == source && step.op != "add") here = std::max(here, Dependence::plain);
      if (from > begin) here = std::max(here, reach[from - 1 - begin]);
    }
    if (here != Dependence::none && step.work > 0) here = Dependence::worked;
  }
  return reach.back() == Dependence::worked;
}

}  // namespace

std::vector<Call> with_implied_calls(const std::vector<Call>& calls) {
  std::vector<Call> all = {calls.front()};
  std::vector<std::size_t> moved_to = {0};
  std::map<std::size_t, std::size_t> open;  // by parent, the implied call that may still grow
  for (std::size_t i = 1; i < calls.size(); ++i) {
    Call call = calls[i];
    const std::size_t parent = call.parent = moved_to[call.parent];
    const std::string member = call.guarded ? "" : member_between(all[parent].module, call.module);
    if (member.empty()) {
      if (!call.span.empty()) open.erase(parent);
    } else {
      if (!open.contains(parent) || all[open[parent]].module != member) {
        open[parent] = all.size();
        all.push_back({.module = member, .parent = parent, .span = call.span, .implied = true});
      }
      call.parent = open[parent];
      all[call.parent].span.end = call.span.end;
    }
    moved_to.push_back(all.size());
    all.push_back(std::move(call));
  }
  return all;
}

bool is_numbered(const std::string& module) {
  const std::string leaf = module.substr(module.rfind('.') + 1);
  return !leaf.empty() && leaf.find_first_not_of("0123456789") == std::string::npos;
}

std::string owner_of(const std::string& module) {
  const std::size_t dot = module.rfind('.');
  return dot == std::string::npos ? "" : module.substr(0, dot);
}

std::vector<std::size_t> children_of(const Outline& outline, std::size_t parent) {
  std::vector<std::size_t> children;
  for (std::size_t i = parent + 1; i < outline.calls.size(); ++i) {
    const Call& call = outline.calls[i];
    if (call.span.begin >= outline.calls[parent].span.end) break;
    if (call.parent == parent && !call.span.empty()) children.push_back(i);
  }
  return children;
}

std::vector<std::size_t> calls_within(const Outline& outline, Span span) {
  std::vector<std::size_t> found;
  for (std::size_t i = 1; i < outline.calls.size(); ++i) {
    const Span& candidate = outline.calls[i].span;
    if (candidate.empty() || !span.holds(candidate)) continue;
    found.push_back(i);
    span.begin = candidate.end;
  }
  return found;
}

bool is_lookup(const Step& step) { return step.op.starts_with("embedding"); }

bool is_control_flow(const Step& step) { return step.op == "If" || step.op == "Loop"; }

bool is_attention(const Step& step) {
  return step.work > 0 && (!step.has_weights || step.op.ends_with("attention"));
}

std::size_t work_in(const Outline& outline, Span span) {
  std::size_t work = 0;
  for (std::size_t i = span.begin; i < span.end; ++i) work += outline.steps[i].work;
  return work;
}

bool any_step(const Outline& outline, Span span, bool (*test)(const Step&)) {
  for (std::size_t i = span.begin; i < span.end; ++i) {
    if (test(outline.steps[i])) return true;
  }
  return false;
}

bool has_weights(const Outline& outline, Span span) {
  return any_step(outline, span, [](const Step& step) { return step.has_weights; });
}

bool is_substantial(const Outline& outline, Span span) {
  return any_step(outline, span, [](const Step& step) { return step.work > 0 || is_lookup(step); });
}

std::vector<bool> dependents_of(const Outline& outline, Span source, std::size_t end) {
  std::vector<bool> depends(end - source.begin);
  const auto carries = [&](std::size_t flow) {
    const std::size_t from = outline.flows[flow].from;
    return from > source.begin && depends[from - 1 - source.begin];
  };
  for (std::size_t i = source.begin; i < end; ++i) {
    depends[i - source.begin] = (i < source.end && is_substantial(outline, {i, i + 1})) ||
                                std::ranges::any_of(outline.steps[i].reads, carries);
  }
  return depends;
}

bool feeds(const Outline& outline, Span earlier, Span later) {
  const std::vector<bool> depends = dependents_of(outline, earlier, later.end);
  for (std::size_t i = later.begin; i < later.end; ++i) {
    if (outline.steps[i].work > 0 && depends[i - earlier.begin]) return true;
  }
  return false;
}

const Barrier* barrier_at(const Outline& outline, std::size_t position) {
  const auto found = std::ranges::find_if(outline.barriers, [&](const Barrier& barrier) {
    return barrier.first < position && position <= barrier.last;
  });
  return found == outline.barriers.end() ? nullptr : &*found;
}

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
