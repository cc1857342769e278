#include <fcntl.h>

#include "orchestrator/cli/command_line.hpp"
#include "orchestrator/io/signals.hpp"

namespace {

/// If stdin, stdout or stderr is closed, the next file opened would take its place.
void fill_standard_descriptors() {
  int fd = 0;
  while (fd >= 0 && fd <= STDERR_FILENO) fd = ::open("/dev/null", O_RDWR);
  ::close(fd);
}

}  // namespace

int main(int argc, char** argv) {
  using namespace shardprof;
  fill_standard_descriptors();
  Console console;
  try {
    const Command command = parse_command_line({argv + 1, argv + argc});
    return std::visit([&](const auto& options) { return run(options, console); }, command);
  } catch (const Interrupted& interruption) {
    console.note(interruption.what());
    return 130;
  } catch (const UsageError& error) {
    console.error(error.what());
    return 2;
  } catch (const std::exception& error) {
    console.error(error.what());
    return 1;
  }
}
