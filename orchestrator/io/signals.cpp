#include "orchestrator/io/signals.hpp"

#include <atomic>
#include <csignal>

namespace shardprof {
namespace {

std::atomic<bool> interrupted{false};
std::atomic<int> resumed{0};

}  // namespace

void catch_signals() {
  const auto interrupt = [](int) { interrupted = true; };
  std::signal(SIGINT, interrupt);
  std::signal(SIGTERM, interrupt);
  if (std::signal(SIGHUP, interrupt) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
  std::signal(SIGCONT, [](int) { ++resumed; });
  // A closed log or a file size limit must give an error, not end the run unsaved.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, children leave no exit status
}

void throw_if_interrupted() {
  if (interrupted) throw Interrupted();
}

int times_resumed() { return resumed; }

}  // namespace shardprof
