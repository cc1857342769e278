#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/staging_folder.hpp"
#include "orchestrator/process/signals.hpp"

namespace shardprof {

int run(const ExportCommand& command, Console& console) {
  catch_signals();
  const fs::path output = OutputFile(command.output).path();
  // The exporter cannot tidy up when it is killed, so it works in a folder of ours.
  const StagingFolder staging(output.parent_path() / (".shardprof-" + std::to_string(::getpid())));
  console.note("exporting " + command.options.source);
  export_model(command.options, staging.path() / "model.pt");
  fs::rename(staging.path() / "model.pt", output);
  console.note("wrote " + command.output);
  return 0;
}

}  // namespace shardprof
