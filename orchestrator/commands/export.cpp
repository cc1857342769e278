#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/io/staging_folder.hpp"

namespace shardprof {
namespace {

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

int run(const ExportCommand& command, Console& console) {
  catch_signals();
  const fs::path output = OutputFile(command.output).path();
  std::error_code no_such_file;
  if (fs::equivalent(output, command.options.source, no_such_file)) {
    throw UsageError("-o names the source itself; give another file");
  }
  // The exporter cannot tidy up when it is killed, so it works in a folder of ours.
  const StagingFolder staging(staging_path(output.parent_path()));
  std::vector<std::string> flags;
  if (!command.text.empty()) {
    flags = {"--text=" + command.text,
             "--inputs-output=" + (staging.path() / "inputs.npz").string()};
  }
  console.note("exporting " + command.options.source);
  export_model(command.options, staging.path() / "model.pt", flags);
  fs::rename(staging.path() / "model.pt", output);
  console.note("wrote " + command.output);
  if (!command.text.empty()) {
    const fs::path inputs = fs::path(output).replace_extension(".inputs.npz");
    fs::rename(staging.path() / "inputs.npz", inputs);
    console.note("wrote " + fs::proximate(inputs).string() + ", for --inputs");
  }
  return 0;
}

}  // namespace shardprof
