#include "orchestrator/model/exporter.hpp"

#include <set>

#include "common/error.hpp"
#include "common/text.hpp"
#include "orchestrator/model/presets.hpp"
#include "orchestrator/process/run_program.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {
namespace {

Preset preset_of(const ExportOptions& options) {
  if (auto preset = find_preset(options.source)) return *preset;
  std::vector<std::string> names;
  for (const Preset& preset : all_presets()) names.push_back(preset.names.front());
  throw Error("there is no preset named " + options.source + "; the nearest are " +
              join(nearest(options.source, names, 3), ", ") + ". Give other models with -M");
}

std::vector<std::string> flags_of(const ExportOptions& options) {
  std::vector<std::string> flags;
  if (options.random_weights) flags.emplace_back("--random-weights");
  if (options.seq_len) flags.push_back("--seq-len=" + std::to_string(*options.seq_len));
  return flags;
}

}  // namespace

void hash_export(const ExportOptions& options, Hasher& hasher) {
  hasher.add(read_file(preset_of(options).file));
  for (const std::string& flag : flags_of(options)) hasher.add(flag);
  std::set<fs::path> sources;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(exporter_folder())) {
    if (entry.path().extension() == ".py") sources.insert(entry.path());
  }
  for (const fs::path& source : sources) hasher.add(read_file(source));
}

void export_model(const ExportOptions& options, const fs::path& output) {
  std::vector<std::string> arguments{"-m",       "shardprof_export",
                                     "-o",       output.string(),
                                     "--preset", preset_of(options).file.string()};
  for (const std::string& flag : flags_of(options)) arguments.push_back(flag);
  const ProgramResult result =
      run_program({.program = python_program(),
                   .arguments = arguments,
                   .environment = {{"PYTHONPATH", exporter_folder().string()}}});
  if (result.state.kind == ChildState::Kind::exited && result.state.code == 0) return;
  const std::string cause = trim(result.output);
  throw Error(cause.empty() ? "the exporter " + to_string(result.state) : cause);
}

}  // namespace shardprof
