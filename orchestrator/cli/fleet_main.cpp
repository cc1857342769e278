// shardprof-fleet: the commands that need MPI. shardprof hands over to it with its own arguments.

#include "orchestrator/cli/command_line.hpp"

int main(int argc, char** argv) {
  using namespace shardprof;
  return run_main([&](Console& console) {
    const std::string command = argc > 1 ? argv[1] : "";
    if (command == "--version") {
      print_result(fleet::mpi_version() + "\n");
      return 0;
    }
    if (command != "fleet" && command != "verify") {
      throw UsageError("shardprof-fleet is started by shardprof; see `shardprof fleet --help`");
    }
    return cli::run_command({argv + 1, argv + argc},
                            {console, fleet::profile_fleet, fleet::verify_on_fleet});
  });
}
