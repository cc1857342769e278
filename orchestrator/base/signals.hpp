// Signals only set a flag here; code that waits looks at it, and unwinds to where it can save.
#pragma once

#include <stdexcept>
#include <string>

namespace shardprof {

/// SIGINT, SIGTERM or SIGHUP has arrived: exit status 130.
class Interrupted : public std::runtime_error {
 public:
  explicit Interrupted(const std::string& message = "interrupted") : std::runtime_error(message) {}
};

void catch_signals();
bool is_interrupted();
void throw_if_interrupted();

/// An interrupted run has had its time for tidying up, and must now wait for nothing.
bool is_overdue_to_exit();

/// How often this process has been continued after a stop, as by Ctrl-Z and `fg`.
int times_resumed();

}  // namespace shardprof
