// Operators through which a test layer reports on the process that runs it, or misbehaves. Each
// returns its tensor, so that the compiler cannot drop the call.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <csignal>
#include <fcntl.h>
#include <fstream>
#include <map>
#include <sched.h>
#include <thread>
#include <torch/library.h>
#include <unistd.h>

namespace {

/// Appends one line of JSON to `log`.
at::Tensor record(const at::Tensor& x, const std::string& log, std::int64_t tag) {
  std::ofstream file(log, std::ios::app);
  file.precision(17);
  const std::chrono::duration<double> now = std::chrono::steady_clock::now().time_since_epoch();
  file << R"({"tag": )" << tag << R"(, "time": )" << now.count() << R"(, "pid": )" << ::getpid()
       << R"(, "parent": )" << ::getppid() << R"(, "grad": )" << c10::GradMode::is_enabled()
       << R"(, "threads": )" << at::get_num_threads() << R"(, "cpu": )" << ::sched_getcpu()
       << R"(, "contiguous": )" << x.is_contiguous() << R"(, "sum": )"
       << x.to(at::kDouble).sum().item<double>() << "}\n";
  return x;
}

/// Does `what` on the process's `call`th call with that `what`.
at::Tensor fault(const at::Tensor& x, const std::string& what, std::int64_t call) {
  static std::map<std::string, std::int64_t> calls;
  if (++calls[what] != call) return x;
  TORCH_CHECK(what != "throw", "the probe was told to throw");
  if (what == "segfault") std::raise(SIGSEGV);
  if (what == "kill") std::raise(SIGKILL);
  if (what == "exit") ::_exit(3);
  if (what == "throw in a thread") {
    std::thread([] { TORCH_CHECK(false, "the probe was told to throw"); }).join();
  }
  if (what == "kill parent") ::kill(::getppid(), SIGKILL);
  if (what == "stop parent") {
    ::kill(::getppid(), SIGSTOP);
    return x;
  }
  for (;;) ::pause();
}

/// Blocks the process's `call`th call until the FIFO is opened for writing and closed again.
at::Tensor gate(const at::Tensor& x, const std::string& fifo, std::int64_t call) {
  static std::int64_t calls = 0;
  if (++calls == call) std::ifstream(fifo).get();
  return x;
}

/// $PROBE_SLOWDOWN times as long, on a host that has it set.
at::Tensor nap(const at::Tensor& x, double seconds) {
  if (const char* factor = std::getenv("PROBE_SLOWDOWN")) seconds *= std::stod(factor);
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  return x;
}

/// Twice as long if, halfway through, another process is in such a nap on the same file.
at::Tensor crowded_nap(const at::Tensor& x, double seconds, const std::string& path) {
  const int file = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  struct flock lock{.l_type = F_RDLCK};
  ::fcntl(file, F_SETLK, &lock);
  nap(x, seconds / 2);
  lock.l_type = F_WRLCK;
  ::fcntl(file, F_GETLK, &lock);
  nap(x, seconds * (lock.l_type == F_UNLCK ? 0.5 : 1.5));
  ::close(file);
  return x;
}

/// Three times as long if the last such nap in this process had the same tag.
at::Tensor lonely_nap(const at::Tensor& x, double seconds, std::int64_t tag) {
  static std::int64_t last = -1;
  return nap(x, seconds * (std::exchange(last, tag) == tag ? 3 : 1));
}

}  // namespace

TORCH_LIBRARY(probe, library) {
  library.def("record", record);
  library.def("fault", fault);
  library.def("gate", gate);
  library.def("nap", nap);
  library.def("crowded_nap", crowded_nap);
  library.def("lonely_nap", lonely_nap);
}
