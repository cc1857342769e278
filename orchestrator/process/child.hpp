// Starting other programs, and waiting for them.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/error.hpp"
#include "common/os.hpp"

namespace shardprof {

struct Launch {
  std::string program;  // searched on PATH if it has no slash
  std::vector<std::string> arguments;
  std::map<std::string, std::string> environment;  // on top of this process's
  int fd = -1;                                     // that the child gets ...
  int as_fd = -1;                                  // ... under this number
  bool joins_errors = false;                       // Its stderr goes where its stdout does.
};

/// The path at which it would be run; empty if there is no such program.
std::string find_program(const std::string& name);

/// Starts a child that dies with this process and reads nothing from the terminal. The caller must
/// reap the id that it returns.
int start_child(const Launch& launch);

/// How to wait for another process.
struct WaitPolicy {
  std::optional<std::chrono::duration<double>> timeout;  // none: for ever
  std::function<void()> while_waiting;  // called about ten times a second, and on an interruption
  /// The wait is part of tidying up, so an interruption ends it only once time for that is up.
  bool tidying = false;
};

/// Waits until `fd` has data or is closed; false after the timeout. Throws `Interrupted`.
bool wait_readable(int fd, const WaitPolicy& wait_policy);
/// The same for several. Returns the index of one that is; negative ones are passed over.
std::optional<std::size_t> wait_for_any(const std::vector<int>& fds, const WaitPolicy& wait_policy);

class TimedOut : public Error {
 public:
  using Error::Error;
};

/// The timeout is for each wait, which suits a program that prints only its outcome.
std::string read_to_end(int fd, std::optional<double> timeout_s);

struct ProgramResult {
  ChildState state;
  std::string output;  // This is its stdout. Its stderr is ours, unless it joins that.

  bool has_succeeded() const { return state.kind == ChildState::Kind::exited && state.code == 0; }
};

/// Runs it to its end. On `Interrupted` or past the timeout, it and whatever it started are killed.
ProgramResult run_program(Launch launch, std::optional<double> timeout_s = {});

/// What the program prints, without the space around it. Throws unless it succeeds.
std::string output_of(const Launch& launch);

}  // namespace shardprof
