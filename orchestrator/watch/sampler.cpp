#include "orchestrator/watch/sampler.hpp"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <fstream>

#include "common/proc_file.hpp"
#include "orchestrator/system/disturbances.hpp"

namespace shardprof {
namespace {

/// The kernel counts CPU time in steps of 10 ms.
constexpr std::chrono::milliseconds first_interval{100};
/// Past it, the interval doubles.
constexpr std::size_t most_moments = 2000;

/// 0 if it has ended.
double resident_bytes_of(int pid) {
  double size = 0;
  double resident_pages = 0;
  std::ifstream("/proc/" + std::to_string(pid) + "/statm") >> size >> resident_pages;
  return resident_pages * static_cast<double>(::sysconf(_SC_PAGESIZE));
}

double system_bytes_in_use() {
  const ProcFile memory("/proc/meminfo");
  if (!memory.text("MemTotal") || !memory.text("MemAvailable")) return 0;
  return static_cast<double>(memory.bytes("MemTotal") - memory.bytes("MemAvailable"));
}

/// Of each two it keeps the one with more memory, so that no peak is lost.
void halve(Timeline& timeline) {
  for (std::size_t i = 0; i + 1 < timeline.size(); i += 2) {
    Moment kept = std::ranges::max(timeline[i], timeline[i + 1], {}, &Moment::process_bytes);
    kept.busy_cpus = (timeline[i].busy_cpus + timeline[i + 1].busy_cpus) / 2;
    timeline[i / 2] = std::move(kept);
  }
  timeline.resize(timeline.size() / 2);
}

}  // namespace

Sampler::Sampler(const SweepLog& log, std::optional<GpuMonitor> gpu)
    : log_(log), gpu_(gpu), thread_([this](const std::stop_token& stop) { run(stop); }) {}

Timeline Sampler::finish() {
  thread_.request_stop();
  thread_.join();
  return std::move(timeline_);
}

void Sampler::run(const std::stop_token& stop) {
  sigset_t all;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);  // they must end the main thread's waits
  const Cpus cpus = allowed_cpus();
  const auto cpu_count = static_cast<double>(cpus.size());
  Activity before = read_cpu_use(cpus);
  std::chrono::milliseconds interval = first_interval;
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  while (!stop.stop_requested()) {
    stopped.wait_for(lock, stop, interval, [] { return false; });
    const SweepLog::Turn turn = log_.turn();
    const Activity now = read_cpu_use(cpus);
    const double idle_cpus = (now.idle_s - before.idle_s) / (now.clock_s - before.clock_s);
    before = now;
    if (turn.pid == 0 || (stop.stop_requested() && !timeline_.empty())) continue;
    Moment moment{
        .time_s = std::max(0.0, static_cast<double>(system_clock_ns() - log_.start_ns()) / 1e9),
        .layers = turn.layers,
        .phase = turn.phase,
        .busy_cpus = std::clamp(cpu_count - idle_cpus, 0.0, cpu_count),
        .process_bytes = resident_bytes_of(turn.pid),
        .system_bytes = system_bytes_in_use()};
    if (gpu_) {
      moment.gpu_percent = gpu_->busy_percent();
      moment.gpu_bytes = gpu_->used_bytes();
    }
    if (timeline_.size() == most_moments) {
      halve(timeline_);
      interval *= 2;
    }
    timeline_.push_back(std::move(moment));
  }
}

}  // namespace shardprof
