// shardprof-fleet: the commands that need MPI. shardprof hands over to it with its own arguments.
#include "fleet/commands/commands.hpp"
#include "fleet/net/world.hpp"
#include "fleet/rank/seat.hpp"
#include "orchestrator/cli/command_line.hpp"
#include "orchestrator/cli/program.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof::fleet {
namespace {

struct Dispatch {
  Console& console;

  template <typename AnyCommand>
  int operator()(const AnyCommand& command) const {
    if constexpr (requires { command.rank; }) {
      console.speak_as(command.rank.host.empty() ? hostname() : command.rank.host);
      catch_signals();
      return run_on_ranks(command, console);
    } else if constexpr (std::is_same_v<AnyCommand, VersionCommand>) {
      print_result(mpi_version() + "\n");
      return 0;
    } else {
      throw UsageError("shardprof-fleet is started by shardprof; see `shardprof fleet --help`");
    }
  }
};

}  // namespace
}  // namespace shardprof::fleet

int main(int argc, char** argv) {
  using namespace shardprof;
  fill_standard_descriptors();
  Console console;
  return exit_status_of(
      [&] {
        return std::visit(fleet::Dispatch{console}, parse_command_line({argv + 1, argv + argc}));
      },
      console);
}
