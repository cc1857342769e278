#include "orchestrator/pipeline/profiled_model.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/profile/job.hpp"
#include "orchestrator/results/conflicts.hpp"

namespace shardprof {
namespace {

/// With the cuts and the runtime of the profile, but with no model yet.
ModelSource source_like(const Results& profile) {
  const Settings& settings = profile.settings;
  ModelSource source{.is_gguf = profile.under_llama_cpp()};
  // Most profiles of TorchScript have had auto, and so have their layers in the cache under that.
  const std::string runtime = settings.runtime.text();
  source.exported.runtime =
      runtime == aoti_name || runtime == eager_name ? runtime : auto_runtime_name;
  if (profile.is_of_stand_in() && source.exported.runtime == auto_runtime_name)
    source.exported.runtime = torchscript_name;
  source.exported.set_device(profile.kind_of_device());
  source.split.granularity = settings.granularity.text();
  source.split.at = settings.at.value_or({});
  return source;
}

ModelSource source_of_file(const fs::path& path, const Results& profile) {
  ModelSource source = source_like(profile);
  source.file = path;
  source.is_trusted = profile.settings.trust_remote_code.value_or(false) ||
                      keeps_own_type(profile.settings.model_source.value_or(""));
  if (!source.is_gguf) export_if_program(source);
  return source;
}

bool has_weights(const fs::path& folder) {
  return std::ranges::any_of(fs::recursive_directory_iterator(folder), [](const fs::path& file) {
    return file.extension() == ".safetensors" || file.extension() == ".bin";
  });
}

/// With the options that the profile's own export had.
ModelSource source_to_export(const std::string& name, const Results& profile) {
  const Settings& settings = profile.settings;
  ModelSource source = source_like(profile);
  ExportOptions& exported = source.exported;
  exported.source = name;
  exported.generation = profile.generation.has_value();
  exported.trains = profile.training.has_value();
  exported.trust_remote_code = settings.trust_remote_code.value_or(false);
  if (settings.seq_len) exported.seq_len = settings.seq_len.value_or(0);
  exported.tensor_parallel = profile.degree();
  exported.images = settings.images.value_or(0);
  exported.image_size = settings.image_size.value_or("");
  exported.inputs_file = source.split.inputs_file = settings.prompt_inputs.value_or("");
  const bool is_recorded = name == settings.model_source.value_or(profile.model_name);
  exported.random_weights = settings.random_weights.value_or(false) &&
                            (is_recorded || (fs::is_directory(name) && !has_weights(name)));
  // A branch on the hub may have moved on.
  if (!source_path(name) && is_recorded) exported.revision = settings.model_commit.text();
  return in_type_of(profile, {.source = source}).source;
}

/// Whether the name is for the exporter, and not that of layers or of a whole model's file.
bool names_a_source(const fs::path& name, const Results& profile) {
  if (profile.under_llama_cpp()) return false;
  if (!fs::exists(name)) {
    return name.string().find_first_of(":#") != std::string::npos ||
           (name == profile.settings.model_source.value_or(profile.model_name) &&
            !name.string().starts_with('.') && !name.is_absolute());
  }
  return !fs::exists(name / manifest_name) && is_library_folder(name);
}

/// Empty if the results record no source, or one that is not on this machine any more.
std::optional<ModelSource> recorded_original(const Results& profile) {
  const std::string name = profile.settings.model_source.value_or("");
  if (name.empty() || (name.starts_with('/') && !source_path(name))) return std::nullopt;
  return source_to_export(name, profile);
}

/// The folder of the user's own that cached layers read their weights from, if it is gone.
std::optional<fs::path> lost_checkpoint(const fs::path& layers) {
  const fs::path link = layers / checkpoint_link_name;
  if (!fs::is_symlink(link) || fs::exists(link)) return std::nullopt;
  const Manifest manifest = open_layer_folder(layers).manifest;
  return manifest.repository.empty() && manifest.has_references()
             ? std::optional(fs::read_symlink(link))
             : std::nullopt;
}

std::string advice_for(const ModelPlace& place, const std::string& what) {
  return place.flag.empty() ? "repeat the profile command with " + what
                            : fmt::format("give {} with {}", what, place.flag);
}

/// In the order in which to try them.
std::vector<ModelSource> sources_for(const ModelPlace& place, const Results& profile) {
  if (place.model) {
    return {names_a_source(*place.model, profile) ? source_to_export(*place.model, profile)
                                                  : source_of_file(*place.model, profile)};
  }
  const fs::path path = profile.settings.model_path.value_or("");
  if (path.empty()) {
    throw UsageError("the results do not say where the model is; " + advice_for(place, "it"));
  }
  const std::optional<ModelSource> original = recorded_original(profile);
  const std::optional<fs::path> lost = fs::exists(path)
                                           ? lost_checkpoint(path)
                                           : fs::path(profile.settings.model_source.value_or(path));
  std::vector<ModelSource> sources;
  if (!lost && !(original && may_be_stale(path))) sources.push_back(source_of_file(path, profile));
  if (original) sources.push_back(*original);
  // The user may have asked for a trace where auto takes eager.
  if (original && original->exported.runtime == auto_runtime_name) {
    ExportOptions& traced = sources.emplace_back(*original).exported;
    traced.runtime = torchscript_name;
    traced.set_device(profile.kind_of_device());
  }
  if (sources.empty()) {
    throw Error(fmt::format("the model is no longer at {}; {}", lost.value().string(),
                            advice_for(place, "its new place")));
  }
  return sources;
}

ModelRequest request_for(const ModelPlace& place, const Results& profile) {
  ModelRequest again{.name = profile.model_name,
                     .keeps_later_inputs = false,
                     .training = profile.training,
                     .makes_inputs = place.needs_inputs};
  if (const auto& generation = profile.generation) {
    again.generation = {generation->prompt, generation->gen, {}, generation->users};
    if (generation->has_own_context()) again.generation.context = generation->context;
  }
  if (!place.inputs_file.empty()) {
    again.inputs.file = fs::absolute(place.inputs_file).lexically_normal();
  } else if (const auto first = profile.inputs.find(1); first != profile.inputs.end()) {
    const std::string& file = first->second.file;
    if (place.needs_inputs && !file.empty() && !fs::exists(file))
      throw Error("the inputs are no longer at " + file + "; give them with --inputs");
  }
  return again;
}

}  // namespace

ProfileSetup find_profiled_model(const ModelPlace& place, const Results& profile, Spawner& spawner,
                                 Console& console) {
  ModelRequest again = request_for(place, profile);
  Results platform{.batch_size = profile.batch_size};
  if (profile.under_llama_cpp()) platform.settings = profile.settings;
  std::string differences;
  for (const ModelSource& source : sources_for(place, profile)) {
    again.source = source;
    ProfileSetup setup =
        set_up_profile(again, profile.batch_size, platform, &profile, spawner, console);
    Results found = setup.description;
    if (found.dtype.empty()) found.dtype = profile.dtype;
    // Random weights only stand in for others.
    if (place.model && profile.settings.random_weights) found.settings.model_hash = {};
    const std::vector<Conflict> conflicts = find_conflicts(profile, found);
    if (conflicts.empty()) return setup;
    const Settings& settings = found.settings;
    differences = describe_conflicts(
        conflicts, "the results", settings.model_source.value_or(settings.model_path.value_or("")));
  }
  throw Error(fmt::format("this is not what was profiled ({}); {}, or profile this one",
                          differences, advice_for(place, "the profiled model")));
}

bool can_find_model(const Results& profile) {
  return fs::exists(profile.settings.model_path.value_or("")) ||
         source_path(profile.settings.model_source.value_or(""));
}

std::optional<ModelSource> original_of(const ModelPlace& place, const Results& profile) {
  if (!place.model) return recorded_original(profile);
  if (!names_a_source(*place.model, profile)) return std::nullopt;
  return source_to_export(*place.model, profile);
}

Spawner spawner_for(const Results& profile, Console& console) {
  return Spawner({.spawn = Spawn::fork,
                  .setup = {.libraries = profile.settings.libraries.value_or({})},
                  .warn = warnings_to(console)});
}

void refuse_stand_in(const Results& profile, const std::string& use) {
  if (!profile.is_of_stand_in()) return;
  throw Error(fmt::format(
      "{} needs the model's own weights, but these layers only stand in for a checkpoint in {}; "
      "run the plan in a program that has its kernels, or profile an unquantised checkpoint",
      use, profile.settings.quantisation.text()));
}

void write_profiled_layers(const ModelPlace& place, const Results& profile,
                           const LayerRange& layers, const fs::path& folder, Console& console) {
  if (profile.settings.runtime.value_or(torchscript_name) != torchscript_name) {
    throw UsageError(
        fmt::format("these results are of {}, so the layers are no modules of TorchScript",
                    profile.settings.runtime.text()));
  }
  if (layers.first > layers.last || layers.last > profile.layers) {
    throw UsageError(fmt::format("there are no layers {} to {}: the model has {} layers",
                                 layers.first, layers.last, profile.layers));
  }
  if (fs::exists(folder) && !(fs::is_directory(folder) && fs::is_empty(folder)))
    throw UsageError(folder.string() + " exists; name a new or empty folder with -o");
  refuse_stand_in(profile, "running the layers");
  catch_signals();
  Spawner spawner = spawner_for(profile, console);
  const LayerFolder model = find_profiled_model(place, profile, spawner, console).model;
  fetch_weights(model, layers_of({{.range = layers}}), console);
  create_folder(folder);
  const StagingFolder staging(folder / ".shardprof-partial");
  std::vector<std::string> names;
  for (int layer = layers.first; layer <= layers.last; ++layer) {
    const LayerInfo& info = model.layer(layer);
    const fs::path file = staging.path() / names.emplace_back(fmt::format("layer_{:03}{}", layer,
                                                                          torchscript_extension));
    if (info.referenced_bytes == 0) {
      fs::create_symlink(fs::absolute(model.file(layer)), file);
      continue;
    }
    check_disk(folder, info.weights_bytes, "the layers");
    spawner.start()->ask(msg::EmbedWeights{model.file(layer), file});
  }
  for (const std::string& name : names) fs::rename(staging.path() / name, folder / name);
}

}  // namespace shardprof
