#include "orchestrator/process/child.hpp"

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/process/v2/environment.hpp>
#include <boost/process/v2/posix/bind_fd.hpp>
#include <boost/process/v2/process.hpp>
#include <boost/process/v2/stdio.hpp>
#include <csignal>
#include <fcntl.h>
#include <fmt/format.h>
#include <poll.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "orchestrator/base/signals.hpp"

namespace shardprof {
namespace {

namespace bp = boost::process::v2;

/// Runs in the child, between fork and exec.
struct TieToParent {
  bool joins_errors = false;
  int parent = ::getpid();

  boost::system::error_code on_exec_setup(bp::posix::default_launcher& /*launcher*/,
                                          const bp::filesystem::path& /*program*/,
                                          const char* const*& /*arguments*/) const {
    detach_and_die_with(parent);
    if (joins_errors) ::dup2(STDOUT_FILENO, STDERR_FILENO);
    return {};
  }
};

std::vector<std::string> environment_with(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
  for (const auto& entry : bp::environment::current()) {
    if (!changes.contains(entry.key().string())) entries.push_back(entry.string());
  }
  for (const auto& [name, value] : changes) entries.emplace_back(name).append("=").append(value);
  return entries;
}

}  // namespace

std::string find_program(const std::string& name) {
  if (name.find('/') == std::string::npos) return bp::environment::find_executable(name).string();
  return ::access(name.c_str(), X_OK) == 0 ? name : "";
}

int start_child(const Launch& launch) {
  const bp::filesystem::path program = find_program(launch.program);
  if (program.empty()) throw Error("cannot find the program " + launch.program);
  // dup2 onto the same number would leave the descriptor to be closed by exec.
  const UniqueFd passed(::fcntl(launch.fd, F_DUPFD_CLOEXEC, launch.as_fd + 1));
  try {
    boost::asio::io_context context;
    bp::process child(context, program, launch.arguments, bp::process_stdio{.in = nullptr},
                      bp::posix::bind_fd(launch.as_fd, passed.get()),
                      bp::process_environment(environment_with(launch.environment)),
                      TieToParent{launch.joins_errors});
    const int pid = child.id();
    child.detach();
    return pid;
  } catch (const boost::system::system_error& error) {
    throw Error("cannot start " + launch.program + ": " + error.code().message());
  }
}

bool wait_readable(int fd, const WaitPolicy& wait_policy) {
  return wait_for_any({fd}, wait_policy).has_value();
}

std::optional<std::size_t> wait_for_any(const std::vector<int>& fds,
                                        const WaitPolicy& wait_policy) {
  std::vector<pollfd> watched;
  watched.reserve(fds.size());
  for (const int fd : fds) watched.push_back({.fd = fd, .events = POLLIN});
  using Clock = std::chrono::steady_clock;
  constexpr int tick_ms = 100;
  auto start = Clock::now();
  int resumed = times_resumed();
  for (;;) {
    if (wait_policy.tidying ? is_overdue_to_exit() : is_interrupted()) {
      if (wait_policy.while_waiting) wait_policy.while_waiting();
      throw Interrupted();
    }
    const int ready = ::poll(watched.data(), watched.size(), tick_ms);
    for (std::size_t i = 0; ready > 0 && i < watched.size(); ++i) {
      if (watched[i].revents != 0) return i;
    }
    if (ready < 0 && errno != EINTR) throw os_error("cannot wait for another process");
    // Time spent suspended is not the other process's fault.
    if (resumed != times_resumed()) start = Clock::now();
    resumed = times_resumed();
    if (wait_policy.timeout && Clock::now() - start > *wait_policy.timeout) return std::nullopt;
    if (wait_policy.while_waiting) wait_policy.while_waiting();
  }
}

std::string read_to_end(int fd, std::optional<double> timeout_s) {
  std::string text;
  std::array<char, 4096> buffer{};
  WaitPolicy wait_policy;
  if (timeout_s) wait_policy.timeout = std::chrono::duration<double>(*timeout_s);
  while (true) {
    if (!wait_readable(fd, wait_policy)) {
      throw TimedOut(
          fmt::format("timed out after {:g} s; if it is only slow, raise --timeout", *timeout_s));
    }
    const ssize_t count = ::read(fd, buffer.data(), buffer.size());
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return text;
}

ProgramResult run_program(Launch launch, std::optional<double> timeout_s) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw os_error("cannot create a pipe");
  const UniqueFd reading(ends[0]);
  UniqueFd writing(ends[1]);
  launch.fd = writing.get();
  launch.as_fd = STDOUT_FILENO;
  const int pid = start_child(launch);
  writing.reset();
  try {
    std::string output = read_to_end(reading.get(), timeout_s);
    return {wait_for_child(pid, Until::ended), std::move(output)};
  } catch (...) {
    ::kill(-pid, SIGKILL);  // the process group that it leads
    wait_for_child(pid, Until::ended);
    throw;
  }
}

std::string output_of(const Launch& launch) {
  const ProgramResult result = run_program(launch);
  if (!result.has_succeeded()) throw Error(launch.program + " " + to_string(result.state));
  return trim(result.output);
}

}  // namespace shardprof
