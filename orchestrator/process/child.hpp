#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardprof {

struct Launch {
  std::string program;  // searched on PATH if it has no slash
  std::vector<std::string> arguments;
  std::map<std::string, std::string> environment;  // on top of this process's
  int fd = -1;                                     // that the child gets ...
  int as_fd = -1;                                  // ... under this number
};

/// The path at which it would be run; empty if there is no such program.
std::string find_program(const std::string& name);

/// Starts a child that dies with this process and reads nothing from the terminal. The caller must
/// reap the id that it returns.
int start_child(const Launch& launch);

/// How to wait for another process.
struct Patience {
  std::optional<std::chrono::duration<double>> timeout;  // none: for ever
  std::function<void()> while_waiting;  // called about ten times a second, and on an interruption
  /// The wait is part of tidying up, so an interruption ends it only once time for that is up.
  bool tidying = false;
};

/// Waits until `fd` has data or is closed; false after the timeout. Throws `Interrupted`.
bool wait_readable(int fd, const Patience& patience);
/// The same for several. Returns the index of one that is; negative ones are passed over.
std::optional<std::size_t> wait_for_any(const std::vector<int>& fds, const Patience& patience);

}  // namespace shardprof
