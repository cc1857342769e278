// Which worker did what and when, for the trace and the timeline.
#pragma once

#include <chrono>
#include <mutex>
#include <vector>

#include "common/insight.hpp"
#include "orchestrator/results/layer_range.hpp"

namespace shardprof {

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
  template <typename Step>
  auto during(std::size_t track, const char* phase, const Step& step) {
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

}  // namespace shardprof
