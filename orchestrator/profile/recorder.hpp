// Follows a sweep: shows its progress, and has its rows saved as they come.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/profile/sweep.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/results/store.hpp"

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

  void show(const SweepAction& step);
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

class Recorder final : public SweepObserver {
 public:
  struct Hooks {
    /// The job's row as a layer or as a range; empty if it has none.
    std::function<std::optional<Row>(const Job&, bool as_layer)> make_row;
    std::function<void(RowUpdates)> save;
    std::function<void()> between_steps = [] {};
    /// What the jobs add to rows that are finished, such as "backward pass"; empty if they make the
    /// rows. An addition is saved only when it is whole, and its failure is not the row's.
    std::string addition;
    /// It gets the rows that a group's single layers will have, and their workers in that order.
    std::function<void(Rows, const std::vector<RangeWorker*>&)> before_release;
  };

  Recorder(const std::vector<Job>& jobs, const StoppingRule& rule, Hooks hooks,
           Progress::Lines lines, Console& console);

  void starting(const SweepAction& step) override;
  void measured(const Job& job) override;
  void sampled(const std::map<const Job*, RangeWorker*>& layers) override;
  void finished(const Job& job) override;
  void failed(const RowUpdates::Failed& failure) override;
  void over_budget(const LayerRange& range, const Footprint& needed) override;

  /// Runs the sweep, and saves whatever is new after it even if it throws.
  void record(const std::function<void()>& sweep) { pacer_.saving(sweep); }
  /// For a step that takes far longer than expected, and may never end, or that is interrupted.
  void save_if_overdue();

  int failures() const { return failures_; }

 private:
  void save();

  Hooks hooks_;
  Progress progress_;
  Console& console_;
  SavePacer pacer_;
  std::set<const Job*> changed_;
  std::vector<RowUpdates::Failed> failed_;
  int failures_ = 0;
  bool warned_of_budget_ = false;
};

}  // namespace shardprof
