#pragma once

#include <chrono>
#include <optional>
#include <vector>

#include "orchestrator/sweep/sweep.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof {

/// How long the jobs that are left will take, judged by the passes so far; empty before the first.
/// `start_s` is what starting a worker takes.
std::optional<double> remaining_seconds(const std::vector<Job>& jobs, const StoppingRule& rule,
                                        double start_s);

/// A bar with an ETA on a terminal. A log gets a line every few seconds.
class Progress {
 public:
  /// What a log gets: those and one for each finished job, those alone, or none.
  enum class Lines { per_row, few, none };

  Progress(const std::vector<Job>& jobs, const StoppingRule& rule, Console& console,
           Lines lines = Lines::per_row);

  void show(const Step& step);
  void finished(const Job& job);

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  const std::vector<Job>& jobs_;
  const StoppingRule& rule_;
  Console& console_;
  Lines lines_;
  Clock::time_point began_ = Clock::now();
  std::optional<Clock::time_point> last_shown_;
  std::optional<Clock::time_point> load_began_;
  Seconds loading_{0};
  int loads_ = 0;
};

}  // namespace shardprof
