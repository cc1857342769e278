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
void throw_if_interrupted();

/// How often this process has been continued after a stop, as by Ctrl-Z and `fg`.
int times_resumed();

}  // namespace shardprof
