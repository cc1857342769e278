// What `profile` settles before it measures anything.
#pragma once
#include "orchestrator/model/model_source.hpp"
#include "orchestrator/profile/executor.hpp"

namespace shardprof {

/// The model, and which of its layers to give what.
struct ModelRequest {
  std::string name;
  ModelSource source;
  Inputs inputs;  // of the first layer profiled
  int layer_start = 1;
  std::optional<int> layer_end;
  /// Where an earlier run started, its inputs take over: its samples were taken on them, and they
  /// may be the way past a layer that fails.
  bool keeps_later_inputs = true;
  GenerationRequest generation;  // its prompt chooses that over a forward pass
  std::optional<Training> training;
  bool makes_inputs = true;  // or only opens and describes the model

  bool generates() const { return generation.any() || source.is_gguf; }
};

struct ProfileSetup {
  LayerFolder model;
  LayerRange layers;
  std::map<int, SharedBundle> inputs;  // by the layer that they enter
  Results description;                 // of this run: all but its rows
};

/// The source with the model's inputs, which shape its export and let its split be checked.
ModelSource source_with(ModelSource source, const Inputs& inputs);

/// The request, with the type that `earlier` was measured in if it leaves the type open.
ModelRequest in_type_of(const Results& earlier, ModelRequest request);

/// `platform` is the part of the description that does not depend on the model.
ProfileSetup set_up_profile(const ModelRequest& request, std::optional<int> asked_batch_size,
                            const Results& platform, const Results* earlier, Spawner& spawner,
                            Console& console);

/// Describes a tensor with that shape for each sample, as a row has it.
inline TensorSpec batched(const Shape& shape, const std::string& dtype) {
  TensorSpec spec{.dtype = dtype, .dims = {Dim::batch()}};
  for (const std::int64_t size : shape) spec.dims.push_back({size});
  return spec;
}

/// Says so if `--runtime auto` has chosen eager PyTorch.
void say_why_eager(const LayerFolder& model, Console& console);

/// Returns one user's seeded prompt, as the first layer takes it.
SharedBundle make_prompt(const Manifest& decoder, int tokens, Spawner& spawner);

}  // namespace shardprof
