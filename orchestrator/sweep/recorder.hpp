#pragma once

#include <chrono>
#include <functional>
#include <set>

#include "orchestrator/report/progress.hpp"
#include "orchestrator/results/store.hpp"
#include "orchestrator/sweep/sweep.hpp"

namespace shardprof {

/// Follows a sweep: saves its results as they come, and tells the user how it goes.
class Recorder final : public SweepObserver {
 public:
  Recorder(ResultsStore& store, std::function<Row(const Job&)> make_row, Progress& progress,
           Console& console);

  void starting(const Step& step) override;
  void measured(const Job& job) override;
  void finished(const Job& job) override;
  void failed(const LayerRange& range, const std::string& cause) override;
  void over_budget(const LayerRange& range, const Footprint& needed) override;

  /// For a step that takes far longer than expected, and may never end, or that is interrupted.
  void save_if_overdue();
  /// Saves whatever is new.
  void save();

  int failures() const { return failures_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  void note_change();
  void save_if_older_than(Seconds age);

  ResultsStore& store_;
  std::function<Row(const Job&)> make_row_;
  Progress& progress_;
  Console& console_;
  std::set<const Job*> changed_;
  std::optional<Clock::time_point> oldest_change_;
  Seconds interval_{1};
  int failures_ = 0;
  bool warned_of_budget_ = false;
};

}  // namespace shardprof
