// All that the rest of the worker knows of a model's format. Each runtime has a folder here.
//
// Timing, memory, pipelines and fleets work for any runtime with LibTorch's tensors. One that runs
// a model only whole needs a worker of its own, which answers `LoadTogether`, `PassTogether` and
// `WatchPlan` as worker/runtimes/llama_cpp does.
#pragma once

#include <ATen/core/ivalue.h>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "common/hasher.hpp"
#include "common/messages.hpp"
#include "worker/runtimes/kv_cache.hpp"

namespace shardprof {

constexpr std::string_view mark_prefix = "shardprof module ";

struct TrainedWeight {
  std::string name;  // the same in every shard that holds it, and in no other
  at::Tensor tensor;
  bool is_shared = false;  // between layers
};

/// Consecutive layers of a model.
class Shard {
 public:
  virtual ~Shard() = default;

  /// Takes what the layer before returned.
  virtual c10::IValue forward(c10::IValue input) = 0;
  /// Weights that several of the layers hold count once.
  virtual std::uint64_t weights_bytes() const = 0;
  virtual void move_to(c10::Device device) = 0;
  /// Whether a pass can do more than return a value, such as print or change a buffer.
  virtual bool has_side_effects() const = 0;
  /// Null unless the layers are a decoder's. Writing to it counts as no side effect.
  virtual KvCache* cache() { return nullptr; }
  /// Returns how much of the passes since the last call went into finding the way to the layers.
  /// A stage spends that once, so it is no part of a layer's time.
  virtual double take_entry_s() { return 0; }
  /// Whether it stands for a program that leaves `malloc` as it comes.
  virtual bool keeps_usual_allocator() const { return false; }

  // For training, after `move_to`.
  /// Puts the layers in training mode, and returns the weights that are not frozen, each once.
  virtual std::vector<TrainedWeight> start_training() { throw cannot_train(); }
  /// One of its layers, counted from 0.
  virtual c10::IValue forward_layer(std::size_t /*index*/, c10::IValue&& /*input*/) {
    throw cannot_train();
  }

  virtual bool has_own_optimizer() const { return false; }
  /// With that optimiser. `tensors` has each weight, followed for AdamW by its two moments.
  virtual void step(Optimizer /*optimizer*/, double /*learning_rate*/,
                    const std::vector<at::Tensor>& /*tensors*/) {
    throw cannot_train();
  }

  // For explaining a layer. A format that cannot do these is still measured.
  /// All that it holds at the moment.
  virtual std::vector<at::Tensor> tensors() const { return {}; }
  /// Those that training would change.
  virtual std::vector<at::Tensor> parameters() const { return {}; }
  /// From now on a pass tells the profiler which module it is in, by events whose names start with
  /// `mark_prefix`. It must come before `move_to`.
  virtual void mark_modules() {}

 private:
  static Error cannot_train() { return Error{"this runtime has no backward pass"}; }
};

class Runtime {
 public:
  virtual ~Runtime() = default;

  /// Does the set-up that would otherwise be done during the first load, and charged to that layer.
  /// It starts no thread and touches no accelerator, so the process can fork afterwards.
  virtual void prime() const = 0;
  virtual bool recognises(const std::string& path) const = 0;

  // These take files that it recognises.
  /// Adds the weights and code, but not what differs between two saves of one model.
  virtual void hash(const std::string& path, Hasher& hasher) const = 0;
  /// The same for two files whose layers do the same work, whatever their weights' values.
  virtual std::string hash_computation(const std::string& path) const = 0;
  /// Copies the file, with the weights that it refers to.
  virtual void embed_weights(const msg::EmbedWeights& request) const = 0;
  /// Loads the libraries that the file names for operators which are not known yet, and returns
  /// whether there were any. It must come before the file is loaded.
  virtual bool load_libraries(const std::string& path) const = 0;
  virtual msg::WeightTypes weight_types(const std::string& path) const = 0;
  /// Gives `reply` all but the layout.
  virtual c10::IValue make_inputs(const msg::MakeInputs& request, msg::MadeInputs& reply) const = 0;
  /// The weights are on the CPU until `move_to`.
  virtual std::unique_ptr<Shard> load(const std::vector<msg::LayerFile>& files) const = 0;

  // Python does these for a format that cannot.
  /// Writes the layers into `request.folder`, which must exist.
  virtual Manifest split(const msg::Split& request) const { throw cannot("cut", request.model); }
  virtual msg::ModuleTree list_modules(const msg::ListModules& request) const {
    throw cannot("cut", request.model);
  }
  virtual void join(const msg::JoinLayers& request) const {
    throw cannot("joined with others", request.files.at(0).path);
  }

 private:
  static Error cannot(const std::string& what, const std::string& path) {
    return Error{path + " is no TorchScript, and cannot be " + what +
                 "; give its folder to profile -M"};
  }
};

/// For a file that no runtime can open: what it is instead, and what to do about it.
std::string explain_wrong_file(const std::string& path);

}  // namespace shardprof
