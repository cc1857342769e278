// What is added to finished rows, in workers and passes of its own so that it disturbs no timing.
#pragma once

#include "orchestrator/results/save_pacer.hpp"
#include "orchestrator/results/store.hpp"
#include "orchestrator/sweep/process_executor.hpp"
#include "orchestrator/sweep/sweep.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof {

struct Extras {
  int operators = 0;    // how many each row lists
  bool traced = false;  // every row's operators are recorded, whether or not it lists them
  bool tensors = false;
  bool backward = false;
};

class RowExtras {
 public:
  /// `chosen` has a job for each row that the run covers, whether or not it had to be timed.
  RowExtras(const Extras& extras, std::vector<Job> chosen, ResultsStore& store, Console& console)
      : extras_(extras), chosen_(std::move(chosen)), store_(store), console_(console) {}

  /// For the rows that lack them. What is found is saved even if they throw.
  void inspect(const std::map<int, SharedBundle>& inputs, ProcessExecutor& executor);
  void time_backward(const std::map<int, SharedBundle>& inputs, const SweepSettings& settings,
                     ProcessExecutor& executor);

  bool has_worked() const { return has_worked_; }
  int failures() const { return failures_; }

 private:
  class BackwardObserver;

  /// The chosen jobs with a finished row that passes the test.
  std::vector<Job> jobs_where(const std::function<bool(const Insight&)>& test) const;
  bool lacks_operators(const Insight& insight) const;
  void change_rows(const Job& job, const std::function<void(Insight&)>& change);
  void fail(const LayerRange& range, const std::string& what, const std::string& cause);

  Extras extras_;
  std::vector<Job> chosen_;
  ResultsStore& store_;
  Console& console_;
  bool has_worked_ = false;
  int failures_ = 0;
  SavePacer pacer_{[this] { store_.save(); }, SavePacer::Seconds(0)};
};

}  // namespace shardprof
