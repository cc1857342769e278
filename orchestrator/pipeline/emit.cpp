#include "orchestrator/pipeline/emit.hpp"

#include <fmt/format.h>

#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/model/compiler.hpp"
#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/profile/job.hpp"

namespace shardprof {
namespace {

constexpr const char* description_name = "stages.json";
constexpr const char* runner_name = "run.py";

Json specs_json(const std::vector<TensorSpec>& specs) {
  Json all = Json::array();
  for (const TensorSpec& spec : specs) {
    Json& one = all.emplace_back(
        Json{{"dtype", spec.dtype.empty() ? Json() : Json(spec.dtype)}, {"shape", Json::array()}});
    for (const Dim& dim : spec.dims)
      one["shape"].push_back(dim.axis ? Json(to_string(dim)) : Json(dim.size));
    if (!spec.name.empty()) one["name"] = spec.name;
    if (spec.limit > 0) one["limit"] = spec.limit;
  }
  return all;
}

/// Layers without a manifest have their shapes only in the results.
std::vector<TensorSpec> or_as_measured(std::vector<TensorSpec> specs,
                                       const std::vector<Shape>& shapes) {
  for (std::size_t i = specs.size(); i < shapes.size(); ++i)
    specs.push_back(batched(shapes[i], ""));
  return specs;
}

Json stage_json(const Stage& stage, const std::string& file, const Results& profile,
                const ProfileSetup& setup) {
  const auto [first, last] = stage.layers;
  const LayerFolder& model = setup.model;
  const std::vector<TensorSpec>& inputs =
      first == 1 ? setup.description.inputs.at(1).tensors : model.layer(first).inputs;
  Json json{{"file", file},
            {"host", stage.host},
            {"device", profile.kind_of_device()},
            {"threads", profile.settings.threads.value_or(1)},
            {"layer_start", first},
            {"layer_end", last},
            {"inputs", specs_json(or_as_measured(inputs, profile.layer_row(first)->shape_in))},
            {"outputs", specs_json(or_as_measured(model.layer(last).outputs,
                                                  profile.layer_row(last)->shape_out))}};
  for (const msg::LayerFile& layer : model.files(stage.layers)) {
    if (!layer.cache) break;
    Json& cache = json["caches"].emplace_back(Json{{"tensors", specs_json(layer.cache->tensors)}});
    if (layer.cache->window > 0) cache["window"] = layer.cache->window;
  }
  return json;
}

/// Returns what it is compiled for, if it is.
std::string write_stage(const LayerFolder& model, const LayerRange& layers,
                        const std::string& device, const fs::path& output, const std::string& name,
                        Spawner& spawner) {
  std::vector<msg::LayerFile> files = model.files(layers);
  if (!model.manifest.is_compiled()) {
    spawner.start()->ask(msg::JoinLayers{files, output});
    return "";
  }
  const StagingFolder whole(output.string() + ".layers");
  for (msg::LayerFile& file : files) {
    if (model.layer(file.layer).referenced_bytes == 0) continue;
    const fs::path copy = whole.path() / model.layer(file.layer).file;
    spawner.start()->ask(msg::EmbedWeights{std::exchange(file.path, copy), copy});
  }
  return compile_together(files, device, output, name, spawner);
}

bool has_device(const std::string& device, Spawner& spawner) {
  try {
    spawner.start()->ask(msg::DescribeRuntime{device});
    return true;
  } catch (const WorkerFailure&) {
    return false;
  }
}

/// Of an earlier plan.
std::vector<fs::path> emitted_files(const fs::path& folder) {
  if (!fs::exists(folder / description_name)) return {};
  std::vector<fs::path> files;
  for (const EmittedStages::One& stage : EmittedStages::read(folder).stages)
    files.push_back(folder / stage.file.filename());
  return files;
}

}  // namespace

void check_stage_folder(const fs::path& folder) {
  if (!fs::exists(folder)) return;
  if (!fs::is_directory(folder))
    throw UsageError(folder.string() + " is a file; --emit takes a folder");
  const std::vector<fs::path> own = emitted_files(folder);
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const std::string name = file.filename();
    if (is_model_file_name(name) && std::ranges::count(own, file) == 0) {
      throw UsageError(fmt::format(
          "{} holds {}, which no plan has written; name a new or empty folder with --emit",
          folder.string(), name));
    }
  }
}

void emit_stages(const fs::path& folder, const Pipeline& pipeline, const ProfileSetup& setup,
                 Spawner& spawner, Console& console) {
  const Scenario& scenario = pipeline.scenario;
  const Stages& stages = pipeline.plan.stages;
  const LayerFolder& model = setup.model;
  if (model.manifest.is_eager()) {
    throw UsageError(
        "these results are of the model's own Python, which no file of a stage can hold; run the "
        "plan with --format device-map or split-spec, or profile with --runtime torchscript");
  }
  const bool compiles = model.manifest.is_compiled();
  fetch_weights(model, layers_of({{.range = {1, model.size()}}}), console);
  create_folder(folder);
  const UniqueFd lock = open_folder(folder);
  wait_for_lock(lock.get(), Lock::exclusive, told_wait(folder, {}, console));
  check_disk(folder, model.weights_bytes({1, model.size()}), "the stages");
  const StagingFolder staging(folder / ".shardprof-partial");

  Json plan{{"model_name", scenario.model_name},
            {"model_hash", setup.description.settings.model_hash.text()},
            {"runtime", setup.description.settings.runtime.text()}};
  plan.update(pipeline.emitted_values());
  if (const auto& digests = setup.description.settings.checkpoint)
    plan["checkpoint"] = digests.value_or({});
  std::vector<std::string> files;
  std::vector<std::string> left_out;
  for (const Stage& stage : stages) {
    const Results& profile = scenario.profiles[stage.type];
    const std::string name = stage_name(files.size(), stage.layers);
    const std::string& file = files.emplace_back(fmt::format(
        "stage_{}{}", files.size() + 1, compiles ? aoti_extension : torchscript_extension));
    console.note((compiles ? "compiling " : "writing ") + name);
    Json& entry = plan["stages"].emplace_back(stage_json(stage, file, profile, setup));
    if (compiles && profile.is_accelerated() && !has_device(profile.kind_of_device(), spawner)) {
      left_out.push_back(fmt::format("{} is left out, as its device is not here; emit it on {}",
                                     file, stage.host));
      continue;
    }
    const std::string target = write_stage(model, stage.layers, profile.kind_of_device(),
                                           staging.path() / file, name, spawner);
    if (!compiles) continue;
    entry["compiled_for"] = target;
    if (profile.system.cpu.text() == describe_machine().cpu) continue;
    console.warning(
        fmt::format("{} is compiled for this machine, but {} has another CPU; run this command "
                    "there, and deploy its own copy",
                    file, stage.host));
  }
  for (const fs::path& old : emitted_files(folder)) fs::remove(old);
  OutputFile(folder / description_name, OutputFile::read_first).replace(json_text(plan));
  // The user may have made it their own.
  if (!fs::exists(folder / runner_name))
    fs::copy_file(exporter_folder() / "shardprof_export/run_stages.py", folder / runner_name);
  std::erase_if(files, [&](const std::string& file) { return !fs::exists(staging.path() / file); });
  for (const std::string& file : files) fs::rename(staging.path() / file, folder / file);
  console.note(fmt::format("wrote {} to {}, with {} and {}", counted(std::ssize(files), "stage"),
                           folder.string(), description_name, runner_name));
  if (!left_out.empty()) throw Error(join(left_out, ". "));
}

EmittedStages EmittedStages::read(const fs::path& folder) {
  const fs::path path = folder / description_name;
  if (!fs::exists(path))
    throw Error(folder.string() + " has no " + description_name + "; write it with `plan --emit`");
  return yaml::in_file(path, [&] {
    const yaml::Node root = yaml::parse(read_file(path));
    EmittedStages emitted{folder, root.at("model_hash").as_text()};
    if (const yaml::Node* digests = root.find("checkpoint"))
      emitted.checkpoint = from_yaml<decltype(emitted.checkpoint)>(*digests);
    int last = 0;
    for (const yaml::Node& stage : root.at("stages").as_list()) {
      const auto first = static_cast<int>(stage.at("layer_start").as_int(last + 1, last + 1));
      last = static_cast<int>(stage.at("layer_end").as_int(first, limits::layers));
      emitted.stages.push_back({fs::absolute(folder / stage.at("file").as_path()),
                                stage.at("host").as_text(),
                                {first, last}});
    }
    if (last == 0) root.at("stages").reject("a list of stages");
    return emitted;
  });
}

bool EmittedStages::are_of(const Results& description) const {
  const Settings& settings = description.settings;
  return model_hash == settings.model_hash.text() &&
         (checkpoint.empty() || checkpoint == settings.checkpoint.value_or({}));
}

msg::LayerFile EmittedStages::file_of(std::size_t stage, const LayerFolder& model) const {
  const One& own = stages.at(stage);
  msg::LayerFile file{.layer = own.layers.first,
                      .path = own.file,
                      .cache = model.layer(own.layers.first).cache,
                      .is_stage = true};
  for (int layer = own.layers.first + 1; layer <= own.layers.last; ++layer) {
    if (const auto& cache = model.layer(layer).cache) file.later_caches.push_back(*cache);
  }
  return file;
}

}  // namespace shardprof
