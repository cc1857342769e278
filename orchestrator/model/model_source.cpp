#include "orchestrator/model/model_source.hpp"

#include <fmt/format.h>
#include <fstream>
#include <regex>
#include <set>

#include "common/hasher.hpp"
#include "common/text.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/model/compiler.hpp"
#include "orchestrator/process/programs.hpp"

namespace shardprof {
namespace {

constexpr const char* exported_manifest_name = "manifest.json";

/// The folder's layer files, all of which must be ones that a split wrote. New TorchScript layers
/// hide any other .pt2 files.
std::vector<std::string> replaceable_layers(const fs::path& folder, const fs::path& model,
                                            bool compiles) {
  std::set<std::string> listed;
  if (fs::exists(folder / manifest_name)) {
    for (const LayerInfo& layer : read_manifest(folder / manifest_name).layers) {
      listed.insert(layer.file);
    }
  }
  std::vector<std::string> names = layer_file_names(folder, torchscript_extension);
  std::ranges::copy_if(layer_file_names(folder, aoti_extension), std::back_inserter(names),
                       [&](const std::string& name) { return compiles || listed.contains(name); });
  std::ranges::copy(layer_file_names(folder, eager_extension), std::back_inserter(names));
  for (const std::string& name : names) {
    std::error_code absent;
    static const std::regex split_name(R"(layer_\d{3,}\.pt[2e]?)");
    if (!listed.contains(name) || !std::regex_match(name, split_name) ||
        fs::equivalent(folder / name, model, absent)) {
      throw Error(folder.string() + " holds " + name +
                  ", which would be taken for a layer; name a new or empty folder with -o");
    }
  }
  return names;
}

/// Writes layers into the folder that it is given.
struct MakeLayers {
  std::function<Manifest(const fs::path&)> write;
  bool compiles = false;
};

Manifest replace_layers(const fs::path& folder, const fs::path& model, const MakeLayers& make,
                        const LockWait& wait) {
  const OutputFile manifest_file(folder / manifest_name, OutputFile::read_first);
  const UniqueFd lock = open_folder(folder);
  wait_for_lock(lock.get(), Lock::exclusive, wait);
  const std::vector<std::string> old_layers = replaceable_layers(folder, model, make.compiles);
  const StagingFolder staging(folder / ".shardprof-partial");

  Manifest manifest = make.write(staging.path());
  if (manifest.model_name.empty()) manifest.model_name = valid_utf8(model.filename());
  std::ranges::transform(manifest.warnings, manifest.warnings.begin(), valid_utf8);

  // In this order, a folder that a kill leaves half done fails the check against its manifest.
  for (const std::string& name : old_layers) fs::remove(folder / name);
  for (const char* name : {tokenizer_name, checkpoint_link_name}) {
    fs::remove(folder / name);
    if (fs::exists(fs::symlink_status(staging.path() / name)))
      fs::rename(staging.path() / name, folder / name);
  }
  manifest_file.replace(manifest_text(manifest));
  for (const LayerInfo& layer : manifest.layers) {
    fs::rename(staging.path() / layer.file, folder / layer.file);
  }
  return manifest;
}

CacheRequest cache_request(const ModelSource& source, Spawner& spawner) {
  CacheRequest request;
  if (source.file) {
    request.state = spawner.start()->ask(msg::HashFiles{{source.file->string()}}).text;
    request.model = fs::canonical(*source.file).string();
  } else {
    request = {.model = canonical_source(source.exported.source),
               .options = export_flags(source.exported),
               .state = export_state(source.exported.source),
               .python = find_program(python_program())};
  }
  // With auto, the entry may hold eager layers.
  if (!source.file && source.exported.runtime == torchscript_name)
    request.options.emplace_back("--runtime=torchscript");
  const SplitOptions& split = source.split;
  for (const TensorSpec& spec : split.inputs) request.options.push_back("-s " + shape_text(spec));
  if (!split.inputs_file.empty()) request.options.push_back("--inputs=" + split.inputs_file);
  if (!split.granularity.empty()) request.options.push_back("--granularity=" + split.granularity);
  if (split.trains && source.file) request.options.emplace_back("--train");
  if (!split.at.empty()) request.options.push_back("--at=" + join(split.at, ","));

  if (request.state) {
    Hasher state;
    state.add(*request.state);
    state.add(sha256_of(worker_library()));
    if (!split.inputs_file.empty()) state.add(sha256_of(split.inputs_file));
    request.state = state.hex();
  }
  return request;
}

/// Leaves no folder behind that it has made in vain.
Manifest write_layers(const fs::path& folder, const fs::path& model, const MakeLayers& make,
                      const LockWait& wait) {
  const bool existed = fs::exists(folder);
  try {
    return replace_layers(folder, model, make, wait);
  } catch (...) {
    std::error_code not_empty;
    if (!existed) fs::remove(folder, not_empty);
    throw;
  }
}

std::vector<std::string> cutting_flags(const SplitOptions& split) {
  std::vector<std::string> flags{"--cut-with=" + worker_launch().program};
  for (const std::string& module : split.at) flags.push_back("--at=" + module);
  if (!split.granularity.empty()) flags.push_back("--granularity=" + split.granularity);
  return flags;
}

/// For the models that the exporter cuts itself: decoders, and all for AOTInductor.
LayerFolder export_layers(const ModelSource& source, std::vector<std::string> flags,
                          const fs::path& folder, Spawner& spawner) {
  if (!source.exported.generation)
    std::ranges::copy(cutting_flags(source.split), std::back_inserter(flags));
  export_model(source.exported, folder, flags);
  LayerFolder layers{folder, read_manifest(folder / exported_manifest_name)};
  compile_into_files(layers, source.device, spawner);
  return layers;
}

/// Returns the files that the exporter says it depended on.
std::vector<fs::path> export_and_split(const ModelSource& source, const fs::path& layers,
                                       const fs::path& scratch, Spawner& spawner,
                                       Console& console) {
  const ExportOptions& exported = source.exported;
  const fs::path list = scratch / "dependencies";
  std::vector<std::string> flags{"--dependencies=" + list.string(), "--only-record-warnings",
                                 "--references"};
  console.note("exporting " + exported.source);
  if (exported.generation || exported.compiles()) {
    const auto write = [&](const fs::path& staging) {
      flags.push_back("--eager-output=" + staging.string());
      return export_layers(source, flags, staging, spawner).manifest;
    };
    write_layers(layers, exported.source, {write, exported.compiles()}, {});
  } else {
    // The exporter writes either the model's trace, or else its eager layers.
    const fs::path eager = scratch / "eager";
    create_folder(eager);
    flags.push_back("--eager-output=" + eager.string());
    std::ranges::copy(cutting_flags(source.split), std::back_inserter(flags));
    export_model(exported, scratch / "model.pt", flags);
    if (fs::exists(eager / exported_manifest_name)) {
      const auto take = [&](const fs::path& staging) {
        fs::rename(eager, staging);
        return read_manifest(staging / exported_manifest_name);
      };
      write_layers(layers, exported.source, {take}, {});
    } else {
      console.note("splitting " + exported.source);
      split_into(layers, scratch / "model.pt", source.split, spawner);
    }
  }
  std::vector<fs::path> files;
  for (const std::string& line : split(read_file(list), '\n')) {
    if (!line.empty()) files.emplace_back(line);
  }
  return files;
}

}  // namespace

Manifest split_into(const fs::path& folder, const fs::path& model, const SplitOptions& options,
                    Spawner& spawner, const LockWait& wait) {
  const auto make = [&](const fs::path& staging) {
    std::error_code left_to_the_worker;
    const std::uint64_t bytes = fs::file_size(model, left_to_the_worker);
    if (!left_to_the_worker) check_disk(folder, bytes, "the layers");
    if (const fs::path link = model.parent_path() / checkpoint_link_name; fs::is_symlink(link))
      fs::copy_symlink(link, staging / checkpoint_link_name);
    const msg::Split request{.model = model.string(),
                             .folder = staging.string(),
                             .inputs = options.inputs,
                             .at = options.at,
                             .granularity = options.granularity,
                             .inputs_file = options.inputs_file,
                             .trains = options.trains};
    return spawner.start()->ask(request).manifest;
  };
  return write_layers(folder, model, {make}, wait);
}

Manifest export_layers_into(const fs::path& folder, const ModelSource& source, Console& console) {
  const ExportOptions& options = source.exported;
  const auto write = [&](const fs::path& staging) {
    Spawner spawner({});
    LayerFolder layers = export_layers(source, {"--only-record-warnings"}, staging, spawner);
    embed_weights(layers, folder / ".shardprof-written", console);
    return layers.manifest;
  };
  return write_layers(folder, options.source, {write, options.compiles()},
                      told_wait(folder, options.timeout_s, console));
}

msg::ModuleTree list_exported_modules(const ExportOptions& options) {
  const StagingFolder scratch = StagingFolder::temporary();
  const fs::path list = scratch.path() / "modules.json";
  std::vector<std::string> flags = cutting_flags({});
  flags.emplace_back("--list");
  export_model(options, list, flags);
  msg::ModuleTree tree;
  for (const Json& module : Json::parse(read_file(list))) {
    tree.modules.push_back({module.at("name"), module.at("type"), module.at("weights_bytes"),
                            module.at("calls"), module.at("obstacle")});
  }
  return tree;
}

LockWait told_wait(const std::string& what, std::optional<double> timeout_s, Console& console) {
  return {what, [&console](const std::string& text) { console.note(text); }, timeout_s};
}

bool export_if_program(ModelSource& source) {
  if (!source.file || fs::is_directory(*source.file)) return false;
  if (!source.exported.compiles() && !is_exported_program(*source.file)) return false;
  source.exported.source = std::exchange(source.file, std::nullopt)->string();
  return true;
}

bool looks_like_gguf(const fs::path& path) {
  if (lower_case(path.extension()) == ".gguf") return true;
  std::error_code absent;
  std::string start(4, ' ');
  return fs::is_regular_file(path, absent) &&
         std::ifstream(path).read(start.data(), std::ssize(start)) && start == "GGUF";
}

LayerFolder prepare_layers(const ModelSource& source, Spawner& spawner, Console& console) {
  if (source.is_gguf) {
    const fs::path path = fs::absolute(source.file.value());
    return {path.parent_path(), spawner.start()->ask(msg::DescribeModel{path}).manifest};
  }
  if (source.file && fs::is_directory(*source.file)) {
    if (const auto changed = changed_source_of(*source.file)) {
      throw Error(fmt::format(
          "{} has changed since the layers in {} were made from it; repeat the profile command, "
          "which tells whether the model is still the same",
          changed->string(), source.file->string()));
    }
    return open_and_hold(*source.file);
  }
  const std::string label = source.file ? source.file->string() : source.exported.source;
  const auto build = [&](const fs::path& layers, const fs::path& scratch) {
    if (!source.file) return export_and_split(source, layers, scratch, spawner, console);
    console.note("splitting " + label);
    split_into(layers, *source.file, source.split, spawner);
    return std::vector<fs::path>();
  };
  return cached_layers(
      cache_request(source, spawner), build,
      told_wait("the cache's entry for " + label, source.exported.timeout_s, console));
}

}  // namespace shardprof
