// The timeline and the Chrome trace of a sweep.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "common/gpu_monitor.hpp"
#include "common/measurements.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/terminal.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/results/store.hpp"

namespace shardprof {

// Which worker did what and when, for the trace and the timeline.

/// That of the profiler's events.
std::int64_t system_clock_ns();

class SweepLog {
 public:
  struct Phase {
    const char* name = "";
    std::int64_t start_ns = 0;
    std::int64_t end_ns = 0;
  };
  struct Track {
    LayerRange layers;
    int pid = 0;
    std::vector<Phase> phases;
    std::vector<OpEvent> events;
  };
  struct Turn {
    LayerRange layers;
    int pid = 0;  // 0 before the first
    const char* phase = "";
  };

  /// Without `keeps_history` it knows only the current turn.
  explicit SweepLog(bool keeps_history) : keeps_history_(keeps_history) {}

  std::size_t add_track(const LayerRange& layers, int pid);
  void add_events(std::size_t track, const std::vector<OpEvent>& events);

  /// Runs `step` as a phase of that track.
  template <typename Work>
  auto during(std::size_t track, const char* phase, const Work& step) {
    const Entered entered(*this, track, phase);
    return step();
  }

  /// The latest to begin. Other threads may call this one.
  Turn turn() const;
  std::int64_t start_ns() const { return start_ns_; }
  const std::vector<Track>& tracks() const { return tracks_; }

 private:
  class Entered {
   public:
    Entered(SweepLog& log, std::size_t track, const char* phase);
    Entered(const Entered&) = delete;
    Entered& operator=(const Entered&) = delete;
    ~Entered();

   private:
    Phase* kept_ = nullptr;
  };

  bool keeps_history_;
  std::int64_t start_ns_ = system_clock_ns();
  std::vector<Track> tracks_;
  mutable std::mutex mutex_;
  Turn turn_;
};

// Takes the timeline in a thread of the orchestrator, so that the workers do nothing for it.

class Sampler {
 public:
  Sampler(const SweepLog& log, std::optional<GpuMonitor> gpu);

  Timeline finish();

 private:
  void run(const std::stop_token& stop);

  const SweepLog& log_;
  std::optional<GpuMonitor> gpu_;
  Timeline timeline_;
  std::jthread thread_;
};

constexpr FileKind trace_kind{
    "a Chrome trace", [](const fs::path& /*path*/, const std::string& start) {
      return trim(start).starts_with('{') && start.find("\"traceEvents\"") != std::string::npos;
    }};

/// Takes the timeline and the trace of one sweep, as far as they are asked for.
class Watch {
 public:
  /// `gpu` is null without an accelerator, and throws if that cannot be watched.
  Watch(bool timeline, bool traced, const std::function<GpuMonitor()>& gpu, Console& console);

  SweepLog& log() { return log_; }
  /// Saves the timeline in the results, and writes the trace if there is a file for it.
  void finish(ResultsStore& store, const std::optional<OutputFile>& trace);

 private:
  SweepLog log_;
  std::optional<Sampler> sampler_;
};

}  // namespace shardprof
