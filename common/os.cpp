#include "common/os.hpp"

#include <charconv>
#include <csignal>
#include <cstring>
#include <fstream>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "common/text.hpp"

namespace shardprof {
namespace {

Error unreadable(const std::string& key, const std::string& path) {
  return Error{"cannot read " + key + " from " + path + "; Linux 4.14 or newer is needed"};
}

std::uint64_t parse_bytes(const std::string& value, const std::string& key,
                          const std::string& path) {
  std::uint64_t number = 0;
  if (std::from_chars(value.data(), value.data() + value.size(), number).ec != std::errc()) {
    throw unreadable(key, path);
  }
  return value.ends_with("kB") ? number * 1024 : number;
}

}  // namespace

ProcFile::ProcFile(const std::string& path, char separator) : path_(path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t split_at = line.find(separator);
    if (split_at == std::string::npos) continue;
    values_.emplace(trim(line.substr(0, split_at)), trim(line.substr(split_at + 1)));
  }
}

std::optional<std::string> ProcFile::text(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  return found->second;
}

std::uint64_t ProcFile::bytes(const std::string& key) const {
  return parse_bytes(text(key).value_or(""), key, path_);
}

std::uint64_t ProcFile::total_bytes(const std::string& path, const std::string& key) {
  const std::string start = key + ":";
  std::optional<std::uint64_t> total;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(start)) continue;
    total = total.value_or(0) + parse_bytes(trim(line.substr(start.size())), key, path);
  }
  if (!total) throw unreadable(key, path);
  return *total;
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path cache_folder() {
  // The XDG specification has a relative path ignored.
  const std::string chosen = variable("XDG_CACHE_HOME");
  if (chosen.starts_with('/')) return std::filesystem::path(chosen) / "shardprof";
  const std::string home = variable("HOME");
  if (home.empty()) throw Error("set XDG_CACHE_HOME or HOME, for the cache");
  return std::filesystem::path(home) / ".cache" / "shardprof";
}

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

void volunteer_for_oom_kill() { std::ofstream("/proc/self/oom_score_adj") << 1000; }

}  // namespace shardprof
