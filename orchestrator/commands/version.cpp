#include "orchestrator/commands/commands.hpp"
#include "orchestrator/process/programs.hpp"
#include "orchestrator/process/run_program.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {

int run(const VersionCommand& /*command*/, Console& console) {
  print_result("shardprof " + version() + "\n");
  try {
    print_result(output_of(worker_launch({"--version"})) + "\n");
  } catch (const Error& error) {
    console.warning(std::string("LibTorch's version is not known: ") + error.what());
  }
  return 0;
}

}  // namespace shardprof
