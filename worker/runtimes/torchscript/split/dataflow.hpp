// Which nodes of a flat model each layer runs, and which values cross each cut.
//
// Steps keep their order, so every change in place happens when it did in the model. The other
// nodes cost next to nothing and give the same result at any time, so each layer that needs one
// runs a copy of it, and its value is never sent.
#pragma once

#include <unordered_map>

#include "worker/runtimes/torchscript/script/flat_model.hpp"

namespace torch::jit {
class AliasDb;
}

namespace shardprof {

/// One layer's part of the flat graph.
struct Slice {
  std::vector<jit::Value*> inputs;  // without `self`
  std::vector<jit::Node*> nodes;    // in order
  std::vector<jit::Value*> outputs;
  bool first = false;  // takes the model's arguments
  bool last = false;   // its one output is the model's
};

/// The top-level values that the node reads, itself or within its blocks.
std::vector<jit::Value*> values_read_by(jit::Node* node);

class Dataflow {
 public:
  explicit Dataflow(const FlatModel& model);

  const std::vector<jit::Node*>& steps() const { return steps_; }
  /// The model's calls, as spans of steps.
  const std::vector<Call>& calls() const { return calls_; }
  const std::vector<Barrier>& barriers() const { return barriers_; }

  /// `starts` has each layer's first step, in order, beginning with 0.
  std::vector<Slice> slice(const std::vector<std::size_t>& starts) const;

 private:
  enum class Role {
    step,
    constant,     // computed from constants alone
    weight,       // an attribute, or a view of one
    scalar,       // arithmetic on numbers, which tracing wraps in tensors
    container,    // a tuple, list or dict that never changes; its items are sent instead
    shape_query,  // copied where its tensor is at hand; elsewhere its result is sent
  };
  struct NodeInfo {
    Role role = Role::step;
    std::size_t order = 0;  // among all top-level nodes
    std::size_t step = 0;   // how many steps come before it
  };
  struct Needs;

  Role role_of(jit::Node* node, const jit::AliasDb& aliases) const;
  Role role_of_operator(const jit::Node* node) const;
  bool has_role(const jit::Value* value, Role role) const;
  /// Only the layer that has such a value can use it.
  bool is_pinned(const jit::Value* value) const;
  std::size_t step_of(const jit::Node* node) const;
  void include_computed_weights(const FlatModel& model);
  void add_barriers(const FlatModel& model, const jit::AliasDb& aliases);

  void require(jit::Value* value, Needs& needs) const;
  Slice slice_between(std::size_t begin, std::size_t end, std::vector<jit::Value*> outputs) const;

  std::shared_ptr<jit::Graph> graph_;
  std::unordered_map<const jit::Node*, NodeInfo> nodes_;
  std::vector<jit::Node*> steps_;
  /// Reads of attributes that `forward` changes, and whether it assigns them.
  std::unordered_map<const jit::Node*, bool> state_;
  std::vector<Call> calls_;
  std::vector<Barrier> barriers_;
};

}  // namespace shardprof
