#include "orchestrator/base/signals.hpp"

#include <atomic>
#include <chrono>
#include <csignal>

namespace shardprof {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds time_to_tidy_up{400};

std::atomic<Clock::time_point> interrupted_at{};
std::atomic<int> resumed{0};

}  // namespace

void catch_signals() {
  const auto interrupt = [](int) {
    if (!is_interrupted()) interrupted_at = Clock::now();
  };
  std::signal(SIGINT, interrupt);
  std::signal(SIGTERM, interrupt);
  if (std::signal(SIGHUP, interrupt) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // under nohup
  std::signal(SIGCONT, [](int) { ++resumed; });
  std::signal(SIGPIPE, SIG_IGN);  // a closed log must not end the run unsaved
  std::signal(SIGCHLD, SIG_DFL);  // if it is ignored, children leave no exit status
}

bool is_interrupted() { return interrupted_at.load() != Clock::time_point(); }

void throw_if_interrupted() {
  if (is_interrupted()) throw Interrupted();
}

bool is_overdue_to_exit() {
  return is_interrupted() && Clock::now() - interrupted_at.load() > time_to_tidy_up;
}

int times_resumed() { return resumed; }

}  // namespace shardprof
