#include "worker/split/cuts.hpp"

#include <algorithm>
#include <map>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

/// Layer names by first step.
using Starts = std::map<std::size_t, std::string>;

constexpr std::size_t suggestions = 3;

const Barrier* barrier_at(const Outline& outline, std::size_t step) {
  const auto found = std::ranges::find_if(outline.barriers, [&](const Barrier& barrier) {
    return barrier.first < step && step <= barrier.last;
  });
  return found == outline.barriers.end() ? nullptr : &*found;
}

void require_module(const Outline& outline, const std::string& name) {
  if (std::ranges::find(outline.modules, name) != outline.modules.end()) return;
  const std::string problem = "the model has no module '" + name + "'";
  if (outline.modules.empty()) {
    throw Error(problem + ", nor any other; if it is frozen, split it before freezing");
  }
  throw Error(problem + "; the nearest names are " +
              join(nearest(name, outline.modules, suggestions), ", "));
}

/// A container is never called itself, so its first member to run stands for it.
std::vector<Call> calls_of(const Outline& outline, const std::string& name) {
  std::vector<Call> calls;
  std::ranges::copy_if(outline.calls, std::back_inserter(calls),
                       [&](const Call& call) { return call.module == name; });
  if (!calls.empty()) return calls;
  const auto member = std::ranges::find_if(
      outline.calls, [&](const Call& call) { return call.module.starts_with(name + "."); });
  if (member != outline.calls.end()) calls.push_back(*member);
  return calls;
}

void add_named_cut(const Outline& outline, const std::string& name, Starts& starts) {
  require_module(outline, name);
  const auto refusal = [&](const std::string& reason) {
    return Error("cannot cut before " + name + ": " + reason + "; choose another module");
  };
  std::vector<Call> calls = calls_of(outline, name);
  if (calls.empty()) throw refusal("forward never calls it");
  std::erase_if(calls, [](const Call& call) { return call.guarded; });
  if (calls.empty()) throw refusal("it runs inside a branch or loop that depends on the input");
  std::erase_if(calls, [&](const Call& call) { return call.begin == outline.steps; });
  if (calls.empty()) throw refusal("the output needs nothing that is computed from there on");
  for (const Call& call : calls) {
    if (const Barrier* barrier = barrier_at(outline, call.begin)) throw refusal(barrier->reason);
    starts.emplace(call.begin, name);
  }
}

/// Indices of the calls that `parent` makes and that compute something.
std::vector<std::size_t> children_of(const Outline& outline, std::size_t parent) {
  std::vector<std::size_t> children;
  for (std::size_t i = parent + 1; i < outline.calls.size(); ++i) {
    const Call& call = outline.calls[i];
    if (call.parent == parent && call.begin < call.end) children.push_back(i);
  }
  return children;
}

Starts cuts_at_children(const Outline& outline) {
  std::vector<std::size_t> children = children_of(outline, 0);
  while (children.size() == 1) children = children_of(outline, children.front());
  Starts starts;
  // What precedes the first child only prepares its arguments, so it gets no layer of its own.
  for (std::size_t i = 1; i < children.size(); ++i) {
    const Call& call = outline.calls[children[i]];
    if (barrier_at(outline, call.begin) == nullptr) starts.emplace(call.begin, call.module);
  }
  return starts;
}

/// The first outermost module that lies wholly before `end`.
std::string first_name(const Outline& outline, std::size_t end) {
  const auto found = std::ranges::find_if(outline.calls, [&](const Call& call) {
    return !call.module.empty() && call.begin < call.end && call.end <= end;
  });
  return found == outline.calls.end() ? outline.class_name : found->module;
}

}  // namespace

std::vector<LayerStart> choose_layers(const Outline& outline, const std::vector<std::string>& at) {
  Starts starts = at.empty() ? cuts_at_children(outline) : Starts{};
  for (const std::string& name : at) add_named_cut(outline, name, starts);
  starts.emplace(0, first_name(outline, starts.empty() ? outline.steps : starts.begin()->first));

  std::vector<LayerStart> layers;
  layers.reserve(starts.size());
  for (const auto& [step, name] : starts) layers.push_back({step, name});
  return layers;
}

}  // namespace shardprof
