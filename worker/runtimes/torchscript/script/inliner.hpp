// One pass of partial evaluation over `forward`.
//
// LibTorch's own inliner records call stacks, but those drop the names of containers and say
// nothing of attributes. This one follows the module objects themselves, so it knows each call's
// true path and each attribute's value, and can decide the branches and loops that depend on them.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "worker/runtimes/torchscript/script/flat_model.hpp"

namespace shardprof {

/// The address of something that can change in place: a storage, a container, or the node that
/// builds a list.
using Identity = const void*;

struct Mutations {
  std::unordered_set<std::string> assigned;  // paths of attributes
  std::unordered_set<Identity> written;

  bool operator==(const Mutations&) const = default;
};

/// What a change in place would change; null for a value that cannot change.
Identity contents_of(const c10::IValue& value);

struct InlinedCall {
  Call call;                  // with no span yet
  const jit::Node* before{};  // the last top-level node when it started
  const jit::Node* last{};    // and when it returned
};

struct Inlined {
  std::shared_ptr<jit::Graph> graph;
  std::vector<InlinedCall> calls;
  /// Attributes that are never assigned are read before this node, and used only after it.
  jit::Node* prologue_end = nullptr;
  // These two are as in `FlatModel`.
  std::unordered_map<const jit::Node*, Attribute> attributes;
  std::unordered_map<const jit::Node*, std::string> owners;
  /// Lists that were taken to be constant, which is wrong if the graph writes to them.
  std::unordered_map<const jit::Value*, Identity> constant_lists;
};

/// Takes everything that is not in `mutated` to be constant.
Inlined inline_forward(const jit::Module& module, const Mutations& mutated);

}  // namespace shardprof
