// A model's `forward` as one graph, with every call inlined and traced back to its module.
#pragma once

#include <memory>
#include <string>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>
#include <unordered_map>
#include <vector>

#include "worker/runtimes/cuts/outline.hpp"

namespace shardprof {

namespace jit = torch::jit;

struct Attribute {
  std::string path;
  c10::IValue value;
};

/// An attribute that `forward` changes.
struct MutatedAttribute {
  std::string path;
  c10::IValue value;  // before the first pass
  /// It is given a new value, rather than only changed in place, so when it is read matters.
  bool assigned = false;
  std::vector<jit::Node*> accesses;  // prim::GetAttr and prim::SetAttr, in blocks too
};

struct FlatModel {
  jit::Module module;
  /// Takes `forward`'s arguments, `self` first. Every weight is a prim::GetAttr by the first name
  /// that the module has for it, and every tuple outside control flow is a prim::TupleConstruct.
  std::shared_ptr<jit::Graph> graph;
  /// As in `Outline`, but spanning the graph's top-level nodes rather than steps.
  std::vector<Call> calls;
  std::vector<MutatedAttribute> mutated;
  /// For each prim::GetAttr and prim::SetAttr on a known module.
  std::unordered_map<const jit::Node*, Attribute> attributes;
  /// For operators, the path of the module whose own code they are in.
  std::unordered_map<const jit::Node*, std::string> owners;
};

/// Puts the module in that mode, and turns the tensor constants in its code into buffers.
FlatModel flatten(const jit::Module& module, bool trains = false);

/// Registers a tensor that the model has no name for, and returns the name that it gets.
std::string add_made_up_buffer(jit::Module& module, const at::Tensor& tensor);
bool is_made_up(const std::string& path);

/// Without the "@1" by which torch.export tells the calls of one module apart.
std::string true_name(const std::string& path);

// Which module each operator of a layer came from.
//
// A layer's file has one flat method, and saving keeps nothing of a node but its kind and its
// place. So the file lists a line "kind module" per operator, and the nth of a kind is matched with
// the nth.

std::string list_owners(const FlatModel& model, const std::vector<jit::Node*>& nodes);

/// Sets the owners of a layer that has been loaded and flattened. A kind of operator of which it
/// has another number than are listed gets none.
void restore_owners(FlatModel& layer, const std::string& listed);

}  // namespace shardprof
