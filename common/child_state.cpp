#include "common/child_state.hpp"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>

#include "common/error.hpp"

namespace shardprof {

ChildState wait_for_child(int pid, Until until) {
  const int options = until == Until::ended ? WEXITED : WEXITED | WSTOPPED | WNOWAIT;
  siginfo_t info{};
  while (::waitid(P_PID, static_cast<id_t>(pid), &info, options) != 0) {
    if (errno != EINTR) throw os_error("cannot wait for process " + std::to_string(pid));
  }
  switch (info.si_code) {
    case CLD_EXITED:
      return {ChildState::Kind::exited, info.si_status};
    case CLD_KILLED:
    case CLD_DUMPED:
      return {ChildState::Kind::killed, info.si_status};
    default:
      return {ChildState::Kind::stopped, info.si_status};
  }
}

std::string to_string(const ChildState& state) {
  if (state.kind == ChildState::Kind::stopped) return "stopped";
  if (state.kind == ChildState::Kind::exited) {
    return "exited with status " + std::to_string(state.code);
  }
  const std::string signal =
      "signal " + std::to_string(state.code) + " (" + ::strsignal(state.code) + ")";
  switch (state.code) {
    case SIGKILL:
      return "was killed by " + signal + ", by hand or by the kernel for lack of memory";
    case SIGABRT:
    case SIGBUS:
    case SIGFPE:
    case SIGILL:
    case SIGSEGV:
      return "crashed with " + signal;
    default:
      return "was killed by " + signal;
  }
}

void detach_and_die_with(int parent) noexcept {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(1);  // it died before the request took effect
  ::setpgid(0, 0);
  std::signal(SIGTTOU, SIG_IGN);  // or a terminal set to `tostop` would stop it for printing
}

}  // namespace shardprof
