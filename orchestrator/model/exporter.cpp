#include "orchestrator/model/exporter.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <set>
#include <sys/stat.h>

#include "common/array_file.hpp"
#include "common/error.hpp"
#include "common/hasher.hpp"
#include "common/text.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/base/yaml.hpp"
#include "orchestrator/process/programs.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {
namespace {

struct Preset {
  fs::path file;
  std::vector<std::string> names;  // the first is the usual one
};

std::vector<Preset> all_presets() {
  std::vector<Preset> presets;
  for (const fs::directory_entry& entry : fs::directory_iterator(presets_folder())) {
    if (entry.path().extension() != ".yml") continue;
    yaml::in_file(entry.path().string(), [&] {
      const yaml::Node root = yaml::parse(read_file(entry.path()));
      Preset& preset = presets.emplace_back(Preset{entry.path(), {root.at("name").as_text()}});
      if (const yaml::Node* aliases = root.find("aliases")) {
        for (const yaml::Node& alias : aliases->as_list()) preset.names.push_back(alias.as_text());
      }
    });
  }
  std::ranges::sort(presets, {}, &Preset::file);
  return presets;
}

std::optional<Preset> find_preset(const std::string& name) {
  for (const Preset& preset : all_presets()) {
    if (std::ranges::count(preset.names, name) > 0) return preset;
  }
  return std::nullopt;
}

/// Without its "#submodule". A '#' before a '/' or a ':' is part of a path.
std::string whole_model(const std::string& source) {
  const std::size_t mark = source.find_last_of("#/:");
  return mark != std::string::npos && source[mark] == '#' ? source.substr(0, mark) : source;
}

/// The file or folder that the source names.
std::optional<fs::path> local_path(const std::string& source) {
  std::error_code no_such_name;
  for (const std::string& path : {source, whole_model(source)}) {
    if (fs::exists(path, no_such_name)) return path;
  }
  return std::nullopt;
}

bool is_callable(const std::string& source) {
  return source.find(':') != std::string::npos && !source.starts_with("timm:") &&
         !source.starts_with("torchvision:") && !local_path(source);
}

bool has_entry(const fs::path& archive, std::string_view ending) {
  return std::ranges::any_of(zip_entry_names(archive),
                             [&](const std::string& name) { return name.ends_with(ending); });
}

constexpr FileKind script_kind{"a TorchScript file",
                               [](const fs::path& path, const std::string& /*start*/) {
                                 return has_entry(path, "/constants.pkl");
                               }};
constexpr FileKind program_kind{"a torch.export program",
                                [](const fs::path& path, const std::string& /*start*/) {
                                  return has_entry(path, "/models/model.json");
                                }};
constexpr FileKind arrays_kind{
    "a file of NumPy arrays",
    [](const fs::path& path, const std::string& /*start*/) { return has_entry(path, ".npy"); }};

/// The exporter takes no file but code and programs. A worker can tell what any other is.
void refuse_other_file(const fs::path& file, const std::string& runtime) {
  if (!fs::is_regular_file(file) || file.extension() == ".py" || is_exported_program(file)) return;
  if (file.filename() == "config.json") throw Error("give the folder that holds " + file.string());
  Spawner({}).start()->ask(msg::HashFiles{{file}});
  if (runtime == aoti_name) {
    throw UsageError(file.string() + " is TorchScript, which AOTInductor does not take; give the " +
                     "Python model or a torch.export program, or leave out --runtime");
  }
  throw Error(file.string() +
              " is TorchScript and needs no export; give it to split, or to profile -M");
}

/// In a fixed order, without hidden folders such as .git, or Python's compiled files.
std::set<fs::path> files_under(const fs::path& root) {
  if (!fs::is_directory(root)) return {root};
  std::set<fs::path> files;
  fs::recursive_directory_iterator walk(root, fs::directory_options::skip_permission_denied);
  for (const fs::directory_entry& entry : walk) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with('.') || name == "__pycache__") {
      walk.disable_recursion_pending();
    } else if (entry.is_regular_file()) {
      files.insert(entry.path());
    }
  }
  return files;
}

/// A name of this process's own in `parent`. Removes those of processes that no longer exist.
fs::path staging_path(const fs::path& parent) {
  const std::string prefix = ".shardprof-export-";
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent, ignored)) {
    const std::string name = entry.path().filename().string();
    if (name.starts_with(prefix) && !fs::exists("/proc/" + name.substr(prefix.size()), ignored)) {
      fs::remove_all(entry.path(), ignored);
    }
  }
  return parent / (prefix + std::to_string(::getpid()));
}

}  // namespace

std::vector<std::string> export_flags(const ExportOptions& options) {
  std::vector<std::string> flags;
  if (options.generation) flags.emplace_back("--generation");
  if (options.compiles() || options.runtime == eager_name)
    flags.push_back("--runtime=" + options.runtime);
  if (options.images > 0) flags.push_back("--images=" + std::to_string(options.images));
  if (!options.image_size.empty()) flags.push_back("--image-size=" + options.image_size);
  if (options.tensor_parallel > 1)
    flags.push_back("--tensor-parallel=" + std::to_string(options.tensor_parallel));
  if (options.is_accelerated) flags.emplace_back("--accelerated");
  if (options.trains) flags.emplace_back("--train");
  if (options.random_weights) flags.emplace_back("--random-weights");
  if (options.trust_remote_code) flags.emplace_back("--trust-remote-code");
  if (options.seq_len) flags.push_back("--seq-len=" + std::to_string(*options.seq_len));
  if (options.batch_size) flags.push_back("--batch-size=" + std::to_string(*options.batch_size));
  if (!options.dtype.empty()) flags.push_back("--dtype=" + options.dtype);
  if (!options.revision.empty()) flags.push_back("--revision=" + options.revision);
  for (const TensorSpec& spec : options.shapes) flags.push_back("--shape=" + shape_text(spec));
  return flags;
}

std::optional<fs::path> source_path(const std::string& source) {
  if (!is_callable(source)) return local_path(source);
  const std::string whole = whole_model(source);
  const std::string file = whole.substr(0, whole.rfind(':'));
  return file.ends_with(".py") ? local_path(file) : std::nullopt;
}

std::string canonical_source(const std::string& source) {
  if (const auto preset = find_preset(source)) return preset->names.front();
  const std::optional<fs::path> path = source_path(source);
  return path ? fs::canonical(*path).string() + source.substr(path->string().size()) : source;
}

bool keeps_own_type(const std::string& source) {
  return is_callable(source) || whole_model(source).ends_with(aoti_extension);
}

bool is_exported_program(const fs::path& file) {
  return file.extension() == ".pt2" && !has_entry(file, "/constants.pkl");
}

std::optional<std::string> export_state(const std::string& source) {
  if (is_callable(source)) return std::nullopt;
  Hasher state;
  for (const fs::path& file : files_under(exporter_folder())) state.add(read_file(file));
  if (const auto preset = find_preset(source)) {
    state.add(read_file(preset->file));
  } else if (const auto path = local_path(source)) {
    for (const fs::path& file : files_under(fs::canonical(*path))) {
      state.add(file.string());
      state.add(file_stamp(file));
      // A copy can keep another file's size and time, but not the time at which it was made.
      struct stat status{};
      ::stat(file.c_str(), &status);
      state.add(fmt::format("{}.{}", status.st_ctim.tv_sec, status.st_ctim.tv_nsec));
    }
  }
  return state.hex();
}

void export_model(const ExportOptions& options, const fs::path& output,
                  const std::vector<std::string>& more_flags) {
  if (const auto path = local_path(options.source)) refuse_other_file(*path, options.runtime);
  if (find_program(python_program()).empty()) {
    throw Error("exporting " + options.source + " needs Python, but there is no " +
                python_program() + "; set SHARDPROF_PYTHON to one with PyTorch, or export and " +
                "split on another machine and give the folder with -M");
  }
  const std::optional<Preset> preset = find_preset(options.source);
  std::vector<std::string> arguments{
      "--output=" + output.string(),
      preset ? "--preset=" + preset->file.string() : "--source=" + options.source};
  for (const std::string& flag : export_flags(options)) arguments.push_back(flag);
  if (options.runtime == auto_runtime_name) arguments.emplace_back("--runtime=auto");
  arguments.insert(arguments.end(), more_flags.begin(), more_flags.end());
  if (!options.inputs_file.empty()) arguments.push_back("--inputs=" + options.inputs_file);
  if (options.generation) arguments.push_back("--context=" + std::to_string(options.context));
  try {
    // It has a worker choose the cuts, except for TorchScript.
    run_python(
        "shardprof_export", arguments, options.timeout_s,
        options.runtime != torchscript_name ? worker_launch().environment : Launch().environment);
  } catch (const TimedOut& error) {
    throw Error("exporting " + options.source + " " + error.what());
  }
}

std::string run_python(const std::string& module, std::vector<std::string> arguments,
                       std::optional<double> timeout_s,
                       std::map<std::string, std::string> environment) {
  const StagingFolder scratch = StagingFolder::temporary();  // for what PyTorch leaves behind
  Launch launch = python_launch(module, std::move(arguments));
  launch.environment.merge(environment);
  launch.environment["TMPDIR"] = scratch.path();
  const ProgramResult result = run_program(std::move(launch), timeout_s);
  std::string output = trim(result.output);
  if (result.has_succeeded()) return output;
  constexpr int wrong_usage = 2;
  if (result.state.kind == ChildState::Kind::exited && result.state.code == wrong_usage &&
      !output.empty()) {
    throw UsageError(output);
  }
  const std::string who = module == "shardprof_export" ? "the exporter " : "Python ";
  throw Error(output.empty() ? who + to_string(result.state) : output);
}

void export_to_file(const ExportOptions& options, const std::string& file,
                    const std::string& sentences, Console& console) {
  const std::string whole = whole_model(options.source);
  const std::vector<fs::path> read{options.source, whole, whole.substr(0, whole.rfind(':')),
                                   sentences, options.inputs_file};
  refuse_to_overwrite("-o", file, read);
  if (options.compiles() && fs::path(file).extension() != aoti_extension)
    throw UsageError("a program for AOTInductor goes in a .pt2 file; end -o with that");
  const fs::path output = OutputFile(file, options.compiles() ? program_kind : script_kind).path();
  // The exporter cannot tidy up when it is killed, so it works in a folder of ours.
  const StagingFolder staging(staging_path(output.parent_path()));
  // Only it can tell what the model's own code reads.
  std::vector<std::string> flags{"--will-replace=" + output.string()};
  fs::path tokens;
  if (!sentences.empty()) {
    tokens = fs::path(output).replace_extension(".inputs.npz");
    refuse_to_overwrite("the inputs file for --text", tokens, read);
    tokens = OutputFile(tokens, arrays_kind).path();
    flags.insert(flags.end(), {"--text=" + sentences,
                               "--inputs-output=" + (staging.path() / "inputs.npz").string(),
                               "--will-replace=" + tokens.string()});
  }
  console.note("exporting " + options.source);
  fs::path model = staging.path() / "model.pt";
  export_model(options, model, flags);
  if (has_entry(model, references_record)) {
    const fs::path light = std::exchange(model, staging.path() / "whole.pt");
    Spawner({}).start()->ask(msg::EmbedWeights{light, model});
  }
  fs::rename(model, output);
  console.note("wrote " + file);
  if (!sentences.empty()) {
    fs::rename(staging.path() / "inputs.npz", tokens);
    console.note("wrote " + fs::proximate(tokens).string() + ", for --inputs");
  }
}

}  // namespace shardprof
