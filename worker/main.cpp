// shardprof-worker: everything that touches a model. The orchestrator starts it, users do not.
#include <fcntl.h>
#include <torch/version.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <string_view>

#include "worker/error_text.hpp"
#include "worker/serve.hpp"

namespace {

/// In place of the default handler, which prints LibTorch's whole backtrace.
[[noreturn]] void report_and_exit() {
  try {
    if (const std::exception_ptr current = std::current_exception()) {
      std::rethrow_exception(current);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardprof-worker: %s\n", shardprof::cause_of(error).c_str());
  } catch (...) {
    std::fputs("shardprof-worker: an error of unknown type\n", stderr);
  }
  ::_exit(1);
}

}  // namespace

int main(int argc, char** argv) try {
  using namespace shardprof;
  if (argc == 2 && std::string_view(argv[1]) == "--version") {
    std::puts("LibTorch " TORCH_VERSION);
    return 0;
  }
  if (argc != 2 || std::string_view(argv[1]) != "--serve" ||
      ::fcntl(worker_channel_fd, F_SETFD, FD_CLOEXEC) != 0) {
    std::fputs("shardprof-worker is started by shardprof; see `shardprof --help`\n", stderr);
    return 2;
  }
  std::set_terminate(report_and_exit);
  ::dup2(STDERR_FILENO, STDOUT_FILENO);  // what a model prints must not mix with results
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  serve(Channel(UniqueFd(worker_channel_fd)));
  ::_exit(0);  // LibTorch's static destructors are slow and have nothing to save
} catch (...) {
  report_and_exit();
}
