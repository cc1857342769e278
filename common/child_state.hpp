// Waiting for a child process, and tying its life to its parent's.
#pragma once

#include <string>

namespace shardprof {

struct ChildState {
  enum class Kind { stopped, exited, killed };
  Kind kind = Kind::exited;
  int code = 0;  // the exit status or the signal
};

enum class Until { stopped_or_ended, ended };

/// Blocks until the child is in that state. Only `Until::ended` reaps it, so until then its id
/// cannot pass to another process and is safe to signal.
ChildState wait_for_child(int pid, Until until);

/// "exited with status 3", "crashed with SIGSEGV (Segmentation fault)", ...
std::string to_string(const ChildState& state);

/// For a new child: be killed when `parent` dies, even while stopped, and leave the terminal's
/// process group, so that Ctrl-C, Ctrl-Z and `fg` reach the orchestrator alone.
void detach_and_die_with(int parent) noexcept;

}  // namespace shardprof
