#include "worker/device/threads.hpp"

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>
#include <functional>
#include <mutex>
#include <poll.h>
#include <sched.h>

namespace shardprof {
namespace {

/// Moves this thread to a CPU that is not among those taken, if it has to and can, and takes that.
void take_a_cpu(cpu_set_t& taken) {
  cpu_set_t allowed;
  int cpu = ::sched_getcpu();
  if (cpu < 0 || cpu >= CPU_SETSIZE || ::sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  if (CPU_ISSET(cpu, &taken)) {
    cpu = 0;
    while (cpu < CPU_SETSIZE && (!CPU_ISSET(cpu, &allowed) || CPU_ISSET(cpu, &taken))) ++cpu;
    if (cpu == CPU_SETSIZE) return;
    cpu_set_t only{};
    CPU_SET(cpu, &only);
    ::sched_setaffinity(0, sizeof only, &only);
    ::sched_setaffinity(0, sizeof allowed, &allowed);
  }
  CPU_SET(cpu, &taken);
}

/// Each thread runs `first`, and then takes a CPU.
void part_threads_after(const std::function<void()>& first) {
  if (at::get_num_threads() == 1) return;
  std::mutex lock;
  cpu_set_t taken{};
  at::Tensor one_each = at::empty({at::get_num_threads()}, at::kByte);
  const auto take = [&](char** /*data*/, const std::int64_t* /*strides*/, std::int64_t /*inner*/,
                        std::int64_t /*outer*/) {
    first();
    const std::scoped_lock held(lock);
    take_a_cpu(taken);
  };
  at::TensorIterator::nullary_op(one_each).for_each(at::TensorIteratorBase::loop2d_t(take),
                                                    /*grain_size=*/1);
}

}  // namespace

void wake_threads_apart() {
  part_threads_after([] {});
}

void sleep_until_readable(int fd) {
  const auto is_ready_within = [fd](int milliseconds) {
    pollfd wanted{fd, POLLIN, 0};
    return ::poll(&wanted, 1, milliseconds) > 0;
  };
  if (!is_ready_within(0)) part_threads_after([&] { is_ready_within(-1); });
}

}  // namespace shardprof
