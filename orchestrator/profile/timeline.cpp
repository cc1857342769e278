#include "orchestrator/profile/timeline.hpp"

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <fmt/format.h>
#include <fstream>
#include <map>
#include <unistd.h>

#include "common/os.hpp"
#include "orchestrator/base/disturbances.hpp"
#include "orchestrator/base/json.hpp"

namespace shardprof {

std::int64_t system_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::size_t SweepLog::add_track(const LayerRange& layers, int pid) {
  tracks_.push_back({layers, pid});
  return tracks_.size() - 1;
}

void SweepLog::add_events(std::size_t track, const std::vector<OpEvent>& events) {
  if (keeps_history_) tracks_[track].events = events;
}

SweepLog::Turn SweepLog::turn() const {
  const std::scoped_lock lock(mutex_);
  return turn_;
}

SweepLog::Entered::Entered(SweepLog& log, std::size_t track, const char* phase) {
  Track& own = log.tracks_[track];
  if (log.keeps_history_) kept_ = &own.phases.emplace_back(Phase{phase, system_clock_ns()});
  const std::scoped_lock lock(log.mutex_);
  log.turn_ = {own.layers, own.pid, phase};
}

SweepLog::Entered::~Entered() {
  if (kept_ != nullptr) kept_->end_ns = system_clock_ns();
}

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

namespace {

constexpr std::size_t counters_process = 1;

/// Holds the events as text, which takes a fraction of the memory.
class Writer {
 public:
  explicit Writer(std::int64_t start_ns) : start_ns_(start_ns) {}

  void add_counters(const Timeline& timeline) {
    name_process(counters_process, "machine");
    for (const Moment& at : timeline) {
      const auto count = [&](const char* name, const char* unit, double value) {
        add({{"ph", "C"},
             {"name", name},
             {"pid", counters_process},
             {"tid", 0},
             {"ts", at.time_s * 1e6},
             {"args", {{unit, value}}}});
      };
      count("CPU", "busy", at.busy_cpus);
      count("worker memory", "MB", at.process_bytes / 1e6);
      count("system memory", "MB", at.system_bytes / 1e6);
      if (at.gpu_percent) count("GPU", "percent", *at.gpu_percent);
      if (at.gpu_bytes) count("GPU memory", "MB", *at.gpu_bytes / 1e6);
    }
  }

  void add_track(const SweepLog::Track& track, std::size_t process) {
    name_process(process, fmt::format("{} (worker {})", to_string(track.layers), track.pid));
    name_thread(process, ++threads_, "phases");
    for (const auto& [name, start_ns, end_ns] : track.phases) {
      add(span("shardprof_phase", name, process, threads_, start_ns, end_ns - start_ns));
    }
    std::map<std::pair<bool, std::uint64_t>, std::size_t> threads;
    std::map<std::uint64_t, std::uint64_t> links;  // each worker has counted its own from 1
    for (const OpEvent& event : track.events) {
      const auto [thread, is_new] =
          threads.try_emplace({event.on_device, event.thread}, threads_ + 1);
      if (is_new) name_thread(process, ++threads_, event.on_device ? "device" : "operators");
      Json entry = span(event.on_device ? "kernel" : "cpu_op", event.name, process, thread->second,
                        event.start_ns, event.duration_ns);
      entry["args"] = {{"Input Dims", event.input_shapes}, {"module", event.module}};
      if (event.flops > 0) entry["args"]["flops"] = event.flops;
      if (event.link != 0)
        entry["args"]["External id"] = links.try_emplace(event.link, ++links_).first->second;
      add(entry);
    }
  }

  std::string text() && {
    return "{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n" + events_ + "\n]}\n";
  }

 private:
  void add(const Json& event) {
    if (!events_.empty()) events_ += ",\n";
    events_ += event.dump(-1, ' ', false, Json::error_handler_t::replace);
  }

  void describe(const char* what, std::size_t process, std::size_t thread, const Json& arguments) {
    add({{"ph", "M"}, {"name", what}, {"pid", process}, {"tid", thread}, {"args", arguments}});
  }
  void name_process(std::size_t process, const std::string& name) {
    describe("process_name", process, 0, {{"name", name}});
    describe("process_sort_index", process, 0, {{"sort_index", process}});
  }
  void name_thread(std::size_t process, std::size_t thread, const char* name) {
    describe("thread_name", process, thread, {{"name", name}});
  }

  Json span(const char* category, const std::string& name, std::size_t process, std::size_t thread,
            std::int64_t start_ns, std::int64_t duration_ns) const {
    return {{"ph", "X"},
            {"cat", category},
            {"name", name},
            {"pid", process},
            {"tid", thread},
            {"ts", static_cast<double>(start_ns - start_ns_) / 1e3},
            {"dur", static_cast<double>(duration_ns) / 1e3}};
  }

  std::int64_t start_ns_;
  std::string events_;
  std::size_t threads_ = 1'000'000;  // viewers want them distinct, also from the processes
  std::uint64_t links_ = 0;
};

/// A process for each worker, with its phases and its operators, and one for the counters.
std::string chrome_trace(const SweepLog& log, const Timeline& timeline) {
  Writer writer(log.start_ns());
  writer.add_counters(timeline);
  std::size_t process = counters_process;
  for (const SweepLog::Track& track : log.tracks()) writer.add_track(track, ++process);
  return std::move(writer).text();
}

std::optional<GpuMonitor> monitor_of(const std::function<GpuMonitor()>& open, Console& console) {
  if (!open) return std::nullopt;
  try {
    const GpuMonitor gpu = open();
    if (!gpu.busy_percent()) console.warning("the timeline lacks the GPU's load, as NVML has none");
    if (!gpu.used_bytes()) console.warning("the timeline lacks the GPU's memory, as NVML has none");
    return gpu;
  } catch (const Error& error) {
    console.warning(std::string("the timeline lacks the GPU: ") + error.what() +
                    "; check nvidia-smi");
    return std::nullopt;
  }
}

}  // namespace

Watch::Watch(bool timeline, bool traced, const std::function<GpuMonitor()>& gpu, Console& console)
    : log_(traced) {
  if (timeline || traced) sampler_.emplace(log_, monitor_of(gpu, console));
}

void Watch::finish(ResultsStore& store, const std::optional<OutputFile>& trace) {
  if (!sampler_) return;
  const Timeline timeline = sampler_->finish();
  sampler_.reset();
  if (!timeline.empty() && store.saved() != nullptr) {
    store.put_timeline(timeline);
    store.save();
  }
  if (trace) trace->replace(chrome_trace(log_, timeline));
}

}  // namespace shardprof
