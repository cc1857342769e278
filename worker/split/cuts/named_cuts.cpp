#include "worker/split/cuts/named_cuts.hpp"

#include <algorithm>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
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
