#include <unistd.h>

#include "orchestrator/base/installation.hpp"
#include "orchestrator/cli/command_line.hpp"
#include "orchestrator/process/programs.hpp"

int main(int argc, char** argv) {
  using namespace shardprof;
  // Becomes the program that links MPI, which reads the arguments again.
  const auto hand_over = [argv](auto&&...) -> int {
    Launch launch = fleet_launch();
    for (const auto& [name, value] : launch.environment) ::setenv(name.c_str(), value.c_str(), 1);
    argv[0] = launch.program.data();
    ::execv(argv[0], argv);
    throw os_error("cannot start " + launch.program);
  };
  return run_main([&](Console& console) {
    std::vector<std::string> words(argv + 1, argv + argc);
    // PipeEdge's runtime starts its scheduler by this name.
    if (fs::path(argv[0]).filename() == "sched-pipeline") words.insert(words.begin(), "plan");
    return cli::run_command(words, {console, hand_over, hand_over});
  });
}
