#pragma once

#include <functional>
#include <set>

#include "orchestrator/results/news.hpp"
#include "orchestrator/results/save_pacer.hpp"
#include "orchestrator/sweep/progress.hpp"
#include "orchestrator/sweep/sweep.hpp"

namespace shardprof {

/// Follows a sweep: has its results saved as they come, and tells the user how it goes.
class Recorder final : public SweepObserver {
 public:
  struct Hooks {
    std::function<Row(const Job&)> make_row;
    std::function<void(News)> save;
    std::function<void()> between_steps = [] {};
  };

  Recorder(Hooks hooks, Progress& progress, Console& console);

  void starting(const Step& step) override;
  void measured(const Job& job) override;
  void finished(const Job& job) override;
  void failed(const LayerRange& range, const std::string& cause) override;
  void over_budget(const LayerRange& range, const Footprint& needed) override;

  /// Runs the sweep, and saves whatever is new after it even if it throws.
  void record(const std::function<void()>& sweep) { pacer_.saving(sweep); }
  /// For a step that takes far longer than expected, and may never end, or that is interrupted.
  void save_if_overdue();

  int failures() const { return failures_; }

 private:
  void save();

  Hooks hooks_;
  Progress& progress_;
  Console& console_;
  SavePacer pacer_;
  std::set<const Job*> changed_;
  std::vector<News::Failed> failed_;
  int failures_ = 0;
  bool warned_of_budget_ = false;
};

}  // namespace shardprof
