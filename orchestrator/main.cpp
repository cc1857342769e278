#include <unistd.h>

#include "orchestrator/cli/command_line.hpp"
#include "orchestrator/cli/program.hpp"
#include "orchestrator/process/programs.hpp"
#include "orchestrator/system/launcher.hpp"

namespace shardprof {
namespace {

/// Runs a command here, or becomes the program that links MPI, which reads the arguments again.
struct Dispatch {
  char** argv;
  Console& console;

  int hand_over() const {
    Launch launch = fleet_launch();
    for (const auto& [name, value] : launch.environment) ::setenv(name.c_str(), value.c_str(), 1);
    argv[0] = launch.program.data();
    ::execv(argv[0], argv);
    throw os_error("cannot start " + launch.program);
  }

  int operator()(const FleetCommand& /*command*/) const { return hand_over(); }
  int operator()(const VerifyCommand& command) const {
    // One task of srun is how a command is run on a node, and may hold a whole pipeline.
    const Launcher launcher = find_launcher();
    const bool is_rank = launcher.ranks > 1 || !command.rank.host.empty() ||
                         (launcher.is_mpirun && !command.options.cluster.empty());
    return is_rank ? hand_over() : run(command, console);
  }
  int operator()(const auto& command) const { return run(command, console); }
};

}  // namespace
}  // namespace shardprof

int main(int argc, char** argv) {
  using namespace shardprof;
  fill_standard_descriptors();
  Console console;
  return exit_status_of(
      [&] {
        std::vector<std::string> words(argv + 1, argv + argc);
        // PipeEdge's runtime starts its scheduler by this name.
        if (fs::path(argv[0]).filename() == "sched-pipeline") words.insert(words.begin(), "plan");
        return std::visit(Dispatch{argv, console}, parse_command_line(words));
      },
      console);
}
