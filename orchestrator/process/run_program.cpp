#include "orchestrator/process/run_program.hpp"

#include <fcntl.h>

#include <array>
#include <csignal>

#include "common/error.hpp"
#include "common/text.hpp"
#include "common/unique_fd.hpp"

namespace shardprof {
namespace {

std::string read_to_end(int fd) {
  std::string text;
  std::array<char, 4096> buffer{};
  while (wait_readable(fd, {})) {
    const ssize_t count = ::read(fd, buffer.data(), buffer.size());
    if (count <= 0) break;
    text.append(buffer.data(), static_cast<std::size_t>(count));
  }
  return text;
}

}  // namespace

ProgramResult run_program(Launch launch) {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) throw os_error("cannot create a pipe");
  const UniqueFd reading(ends[0]);
  UniqueFd writing(ends[1]);
  launch.fd = writing.get();
  launch.as_fd = STDOUT_FILENO;
  const int pid = start_child(launch);
  writing.reset();
  try {
    std::string output = read_to_end(reading.get());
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
