#include "orchestrator/cli/program.hpp"

#include <fcntl.h>
#include <unistd.h>

#include "common/error.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof {

void fill_standard_descriptors() {
  int fd = 0;
  while (fd >= 0 && fd <= STDERR_FILENO) fd = ::open("/dev/null", O_RDWR);
  ::close(fd);
}

int exit_status_of(const std::function<int()>& work, Console& console) {
  try {
    return work();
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

}  // namespace shardprof
