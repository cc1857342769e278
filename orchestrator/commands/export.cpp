#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/io/staging_folder.hpp"

namespace shardprof {

int run(const ExportCommand& command, Console& console) {
  catch_signals();
  const fs::path output = OutputFile(command.output).path();
  std::error_code no_such_file;
  if (fs::equivalent(output, command.options.source, no_such_file)) {
    throw UsageError("-o names the source itself; give another file");
  }
  // The exporter cannot tidy up when it is killed, so it works in a folder of ours.
  const StagingFolder staging(output.parent_path() / (".shardprof-" + std::to_string(::getpid())));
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
