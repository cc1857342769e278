#include "orchestrator/profile/setup.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <vector>

#include "common/array_file.hpp"
#include "common/limits.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/model/tokens.hpp"
#include "orchestrator/profile/joint_executor.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {
namespace {

/// Where a sweep's chain of tensors begins. Its tensors may still lack their types.
struct FirstInputs {
  int layer = 1;
  Inputs inputs;
};

/// Takes the manifest's layout for a tensor of the same sizes, as it may have its batch elsewhere.
std::vector<TensorSpec> laid_out_as(std::vector<TensorSpec> specs,
                                    const std::vector<TensorSpec>& known) {
  for (std::size_t i = 0; i < std::min(specs.size(), known.size()); ++i) {
    if (typed_sizes(specs[i]) == typed_sizes(known[i])) specs[i].dims = known[i].dims;
  }
  return specs;
}

/// A file of bare rows records no inputs, but it has their shapes, and its dtype is the first
/// one's.
std::vector<TensorSpec> specs_of_row(const Row& row, const std::string& dtype) {
  std::vector<TensorSpec> specs;
  specs.reserve(row.shape_in.size());
  for (const Shape& shape : row.shape_in) specs.push_back(batched(shape, dtype));
  return specs;
}

/// What the user gave for the model's own input, now or in the run that `earlier` comes from.
/// `given` is what this run was given for layer `start`.
Inputs model_inputs_given(const Inputs& given, int start, const Results* earlier) {
  if (start == 1 && given.are_given()) return given;
  return earlier != nullptr && earlier->inputs.contains(1) ? earlier->inputs.at(1) : Inputs{};
}

/// For a sweep from `start`: what was given, else what `earlier` began with at or before it, else
/// the manifest's first layer.
FirstInputs choose_first_inputs(const Inputs& given, int start, const LayerFolder& model,
                                bool is_exported, const Results* earlier) {
  if (given.are_given()) {
    FirstInputs first{start, given};
    const std::vector<TensorSpec>& known = model.layer(start).inputs;
    first.inputs.tensors = laid_out_as(given.shapes, known);
    // A library's model knows the sizes of the inputs that the user has left out.
    for (std::size_t i = given.shapes.size();
         is_exported && start == 1 && i > 0 && i < known.size(); ++i)
      first.inputs.tensors.push_back(known[i]);
    return first;
  }
  if (earlier != nullptr) {
    if (auto after = earlier->inputs.upper_bound(start); after != earlier->inputs.begin()) {
      --after;
      return {after->first, after->second};
    }
    if (!earlier->layer_rows.empty() && earlier->layer_rows.begin()->first.first <= start) {
      const auto& [range, row] = *earlier->layer_rows.begin();
      const bool token_ids = range.first == 1 && earlier->dtype == "torch.int64";
      return {range.first,
              {laid_out_as(specs_of_row(row, token_ids ? earlier->dtype : ""),
                           model.layer(range.first).inputs)}};
    }
  }
  if (model.layer(1).inputs.empty()) {
    throw UsageError(
        fmt::format("nothing says what input layer {} takes; give its shape without "
                    "the batch, such as -s 3,224,224 or -s 128:int64, or --inputs",
                    start));
  }
  return {1, {model.layer(1).inputs}};
}

LayerRange chosen_layers(const ModelRequest& request, const LayerFolder& model) {
  const LayerRange layers{request.layer_start, request.layer_end.value_or(model.size())};
  if (std::max(layers.first, layers.last) > model.size()) {
    throw UsageError(fmt::format("there is no layer {}: the model has {} layers",
                                 std::max(layers.first, layers.last), model.size()));
  }
  return layers;
}

std::string hash_of_layers(const LayerFolder& model, Spawner& spawner) {
  if (model.manifest.gguf) return model.manifest.gguf->hash;
  msg::HashFiles request;
  for (int layer = 1; layer <= model.size(); ++layer) request.paths.push_back(model.file(layer));
  const std::string_view prefix = model.manifest.has_references() ? reference_hash_prefix : "";
  return std::string(prefix) + spawner.start()->ask(request).text;
}

/// Where the hashes cannot tell two models apart, the sizes of their layers still may.
void check_sizes(const Results& earlier, const LayerFolder& model) {
  for (const auto& [range, row] : earlier.layer_rows) {
    const std::uint64_t bytes = range.last <= model.size() ? model.weights_bytes(range) : 0;
    const std::uint64_t measured = as_measured(row).weights_bytes.value_or(bytes);
    if (measured == bytes) continue;
    throw Error(fmt::format(
        "the results are of another model: {} has {} bytes of weights there, but {} here",
        to_string(range), measured, bytes));
  }
}

/// Of each kind, that of the first layer which has such weights.
ModelTypes types_of_layers(const LayerFolder& model, Spawner& spawner) {
  if (!model.manifest.types.dtype.empty()) return model.manifest.types;
  std::string floating;
  std::string quantised;
  std::unique_ptr<Worker> worker;
  for (int layer = 1; (floating.empty() || quantised.empty()) && layer <= model.size(); ++layer) {
    try {
      if (!worker) worker = spawner.start();
      const msg::WeightTypes found = worker->ask(msg::FindDtype{model.file(layer)});
      if (floating.empty()) floating = found.floating;
      if (quantised.empty()) quantised = found.quantised;
    } catch (const WorkerFailure&) {
      worker.reset();  // the sweep will report this layer, and measure those that it can
    }
  }
  return ModelTypes::of(floating, quantised);
}

/// Makes the inputs, and completes their description in `first`.
std::pair<SharedBundle, int> make_inputs(FirstInputs& first, std::optional<int> batch_size,
                                         bool trains, const LayerFolder& model,
                                         const std::string& dtype, Spawner& spawner,
                                         Console& console) {
  const std::int64_t fixed = model.manifest.fixed_batch_size;
  Inputs& inputs = first.inputs;
  if (first.layer == 1 && fixed == 0 && inputs.file.empty() && !any_has_batch(inputs.tensors)) {
    throw Error(
        "the recorded inputs of layer 1 have no batch dimension; write `batch` in their shape");
  }
  if (!inputs.file.empty()) inputs.sha256 = sha256_of(inputs.file);
  const msg::MakeInputs request{
      .layer_path = model.file(first.layer),
      .file = inputs.file,
      .specs = inputs.tensors,
      .declared = model.layer(first.layer).inputs,
      .model_dtype = dtype,
      .workload = {
          .kind = trains && first.layer > 1 ? Workload::Kind::train : Workload::Kind::forward,
          .batch = batch_size.value_or(fixed > 0 ? fixed : default_batch_size)}};
  UniqueFd segment;
  msg::MadeInputs made;
  try {
    made = spawner.start()->ask(request, -1, &segment);
  } catch (const WorkerFailure& failure) {
    throw Error(fmt::format("layer {} cannot be given its input: {}", first.layer, failure.what()));
  }
  for (const std::string& note : made.notes) console.warning(note);
  if (made.batch_size != batch_size.value_or(made.batch_size)) {
    throw UsageError(fmt::format("-b is {}, but {} holds a batch of {}; leave out -b", *batch_size,
                                 inputs.file, made.batch_size));
  }
  if (made.batch_size < 1 || made.batch_size > limits::batch_size) {
    throw Error(fmt::format("a batch holds at most {} samples", limits::batch_size));
  }
  if (fixed > 0 && made.batch_size != fixed) {
    throw Error(
        fmt::format("the model takes only batches of {}, not {}; use that size, or export "
                    "it again at the one that you want",
                    fixed, made.batch_size));
  }
  inputs.tensors = std::move(made.specs);
  return {
      std::make_shared<Bundle>(Bundle{std::move(made.layout), Segment::adopt(std::move(segment))}),
      static_cast<int>(made.batch_size)};
}

/// A model with no weights computes in the type of its input.
std::string dtype_of_inputs(const std::vector<TensorSpec>& specs) {
  const auto found = std::ranges::find_if(
      specs, [](const TensorSpec& spec) { return spec.dtype.find("float") != std::string::npos; });
  return found != specs.end() ? found->dtype : "torch.float32";
}

void describe_source(Settings& settings, const ExportOptions& exported) {
  settings.model_source.set(canonical_source(exported.source));
  if (!exported.dtype.empty()) settings.export_dtype.set(exported.dtype);
  if (exported.seq_len) settings.seq_len.set(*exported.seq_len);
  if (exported.images > 0) settings.images.set(exported.images);
  if (!exported.image_size.empty()) settings.image_size.set(exported.image_size);
  if (exported.generation && !exported.inputs_file.empty())
    settings.prompt_inputs.set(exported.inputs_file);
  if (exported.trust_remote_code) settings.trust_remote_code.set(true);
}

/// On the hub, the commit tells one checkpoint from another.
void describe_checkpoint(Settings& settings, const LayerFolder& model) {
  if (!model.manifest.repository.empty()) return;
  std::map<std::string, std::string> digests;
  for (const LayerInfo& layer : model.manifest.layers)
    digests.merge(checkpoint_digests(model, layer));
  if (!digests.empty()) settings.checkpoint.set(digests);
}

void describe_model(Settings& settings, const ModelSource& source, const LayerFolder& model,
                    const std::string& hash) {
  // A link's name may be what leads to the other files of a split model.
  settings.model_path.set(source.is_gguf ? model.file(1).lexically_normal()
                                         : fs::weakly_canonical(source.file.value_or(model.path)));
  if (source.is_gguf) {
    settings.quantisation.set(model.manifest.gguf->quantisation);
  } else {
    settings.runtime.set(model.manifest.runtime());
  }
  settings.model_hash.set(hash);
  if (!model.manifest.config_hash.empty()) settings.config_hash.set(model.manifest.config_hash);
  describe_checkpoint(settings, model);
  if (!source.file) describe_source(settings, source.exported);
  if (model.manifest.tensor_parallel > 1) {
    settings.tensor_parallel.set(model.manifest.tensor_parallel);
    settings.cache_parts.set(std::max(model.manifest.cache_parts, 1));
  }
  if (!model.manifest.kernels.empty()) settings.quantisation.set(model.manifest.kernels);
  if (!model.manifest.quantisation.empty()) {
    settings.quantisation.set(model.manifest.quantisation);
    settings.stand_in.set(true);
  }
  if (!source.exported.revision.empty()) settings.revision.set(source.exported.revision);
  if (!model.manifest.model_commit.empty()) settings.model_commit.set(model.manifest.model_commit);
  if (source.exported.random_weights || (source.is_gguf && model.manifest.gguf->is_header_only))
    settings.random_weights.set(true);
  if (!source.split.granularity.empty()) settings.granularity.set(source.split.granularity);
  if (!source.split.at.empty()) settings.at.set(source.split.at);
}

std::vector<Structure> structure_of(const LayerFolder& model) {
  std::vector<Structure> structure;
  for (const LayerInfo& layer : model.manifest.layers) {
    if (!layer.structure) return {};
    structure.push_back(*layer.structure);
  }
  const auto holder_of = [&](const std::string& module) {
    const auto is_or_has_it = [&](const std::string& held) {
      return (module + ".").starts_with(held + ".");
    };
    return std::ranges::find_if(structure, [&](const Structure& layer) {
      return std::ranges::any_of(layer.holds, is_or_has_it);
    });
  };
  for (const auto& [reader, owner] : model.manifest.shared_caches) {
    const auto reading = holder_of(reader);
    const auto owning = holder_of(owner);
    if (reading == structure.end() || owning >= reading) continue;
    const int number = static_cast<int>(owning - structure.begin()) + 1;
    reading->cache_of = std::min(number, reading->cache_of.value_or(number));
  }
  return structure;
}

/// Refuses layers that were not exported for what is asked.
void check_kind(const ModelRequest& request, const LayerFolder& model) {
  if (model.manifest.trains && !request.training) {
    throw UsageError(request.source.file.value_or(model.path).string() +
                     " was traced in training mode; add --train, or export it again without");
  }
  if (model.manifest.decoder && request.training) {
    throw UsageError(model.path.string() +
                     " holds a model that generates text; to train it, name it with -m");
  }
  if (model.manifest.decoder.has_value() == request.generates()) return;
  throw UsageError(
      model.path.string() +
      (model.manifest.decoder
           ? " holds a model that generates text; give the prompt's length with -p"
           : " does not generate text, as it has no cache; leave out -p, name the "
             "model with -m, or make its layers with `shardprof export --generation`"));
}

/// Every workload takes its tokens from one prompt of the longest length.
void set_up_generation(const GenerationRequest& request, ProfileSetup& setup, Spawner& spawner) {
  const Manifest& manifest = setup.model.manifest;
  const Generation generation =
      settle(request, {.prompt = default_prompt,
                       .gen = default_gen,
                       .positions = manifest.decoder.value().positions,
                       .least_prompt = static_cast<int>(manifest.decoder->prompt_start.size())});
  setup.description.generation = generation;
  setup.description.batch_size = 1;
  setup.description.inputs = {{1, {manifest.layers.at(0).inputs}}};
  if (manifest.gguf) {
    check_users_of_llama_cpp(generation);
    setup.inputs = no_inputs(setup.model);
    return;
  }
  setup.inputs[1] = make_prompt(manifest, generation.prompt, spawner);
}

}  // namespace

SharedBundle make_prompt(const Manifest& decoder, int tokens, Spawner& spawner) {
  UniqueFd segment;
  msg::MadeInputs made = spawner.start()->ask(
      msg::MakePrompt{made_up_prompts(decoder, 1, tokens).at(0)}, -1, &segment);
  return std::make_shared<Bundle>(
      Bundle{std::move(made.layout), Segment::adopt(std::move(segment))});
}

ModelSource source_with(ModelSource source, const Inputs& inputs) {
  source.split.inputs_file = inputs.file;
  (source.file ? source.split.inputs : source.exported.shapes) = inputs.shapes;
  if (source.file || inputs.file.empty()) return source;
  // A file that cannot be read is refused here, without a wait for Python.
  read_arrays(inputs.file, [](const auto&...) { return std::span<char>(); });
  source.exported.inputs_file = inputs.file;
  return source;
}

ModelRequest in_type_of(const Results& earlier, ModelRequest request) {
  ExportOptions& exported = request.source.exported;
  if (request.source.file || !exported.dtype.empty() || !earlier.has_measurements()) return request;
  exported.dtype = earlier.settings.export_dtype.text();
  // Results that do not record their source are from before a checkpoint kept its stored type. They
  // are in float32 unless a type was asked for, and the user's own code and programs keep theirs.
  const std::string stored = earlier.activation_dtype().substr(std::string_view("torch.").size());
  if (!earlier.settings.model_source && !keeps_own_type(exported.source) &&
      (stored == "float32" || stored == "float16" || stored == "bfloat16"))
    exported.dtype = stored;
  return request;
}

void say_why_eager(const LayerFolder& model, Console& console) {
  if (!model.manifest.why_eager.empty())
    console.note("the model's own Python is measured, since " + model.manifest.why_eager);
}

ProfileSetup set_up_profile(const ModelRequest& request, std::optional<int> asked_batch_size,
                            const Results& platform, const Results* earlier, Spawner& spawner,
                            Console& console) {
  const bool generates = request.generates();
  ModelSource source =
      generates && request.inputs.file.empty()
          ? request.source
          : source_with(request.source,
                        generates
                            ? request.inputs
                            : model_inputs_given(request.inputs, request.layer_start, earlier));
  const bool trains = request.training.has_value();
  source.exported.trains = source.split.trains = trains;
  ProfileSetup setup{.model = prepare_layers(source, spawner, console), .description = platform};
  setup.description.training = request.training;
  check_kind(request, setup.model);
  if (generates) set_up_generation(request.generation, setup, spawner);
  const std::int64_t fixed = setup.model.manifest.fixed_batch_size;
  if (fixed > 0 && asked_batch_size.value_or(fixed) != fixed && !source.file &&
      !source.exported.source.ends_with(".pt2")) {
    source.exported.batch_size = asked_batch_size;  // tracing bakes in whichever it is given
    setup.model = prepare_layers(source, spawner, console);
  }
  setup.model.is_trusted = source.is_trusted || source.exported.trust_remote_code ||
                           (!source.file && keeps_own_type(source.exported.source));
  for (const std::string& warning : setup.model.manifest.warnings) console.warning(warning);
  setup.layers = chosen_layers(request, setup.model);
  const std::string hash = hash_of_layers(setup.model, spawner);
  const ModelTypes types = types_of_layers(setup.model, spawner);
  const std::string& dtype = types.floating();

  Results& description = setup.description;
  description.model_name = valid_utf8(request.name);
  description.add_warnings(setup.model.manifest.warnings);
  description.dtype = types.dtype;
  description.float_dtype = types.float_dtype;
  description.layers = setup.model.size();
  description.structure = structure_of(setup.model);
  describe_model(description.settings, source, setup.model, hash);
  if (earlier != nullptr && (!has_like_hashes(*earlier, description) ||
                             (source.is_gguf && earlier->settings.random_weights)))
    check_sizes(*earlier, setup.model);
  if (generates || !request.makes_inputs) return setup;

  FirstInputs first =
      choose_first_inputs(request.inputs, setup.layers.first, setup.model, !source.file, earlier);
  if (trains && first.layer > 1) {
    console.warning(fmt::format(
        "layer {} is given its input, which is taken to want a gradient; if all the weights before "
        "it are frozen, start at layer 1",
        first.layer));
  }
  int batch_size = 0;
  std::tie(setup.inputs[first.layer], batch_size) =
      make_inputs(first, asked_batch_size, trains, setup.model, dtype, spawner, console);
  if (dtype.empty()) description.dtype = dtype_of_inputs(first.inputs.tensors);
  description.batch_size = batch_size;
  description.inputs = {{first.layer, first.inputs}};
  if (earlier != nullptr && request.keeps_later_inputs &&
      find_conflicts(*earlier, setup.description).empty()) {
    for (const auto& [layer, inputs] : earlier->inputs) {
      if (layer <= first.layer || layer > setup.layers.last) continue;
      FirstInputs later{layer, inputs};
      setup.inputs[layer] =
          make_inputs(later, batch_size, trains, setup.model, dtype, spawner, console).first;
      setup.description.inputs[layer] = later.inputs;
    }
  }
  return setup;
}

}  // namespace shardprof
