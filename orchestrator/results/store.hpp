// The results file of a running sweep.
//
// The store holds only this run's rows. A save locks the file, lays them over what it holds at that
// moment and replaces it whole, so a reader never sees half a file and two runs on one file keep
// each other's rows.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <set>

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

class ResultsStore {
 public:
  /// Throws if the file cannot be written, or exists and is not a whole results file. With a
  /// degree above 1, it is the store of that share within the file.
  explicit ResultsStore(const fs::path& path, int degree = 1);

  /// As the user typed it.
  const std::string& name() const { return name_; }
  /// The file as last read or written; null if there is none.
  const Results* saved() const { return whole_ ? whole_->at_degree(degree_) : nullptr; }
  const Results* whole() const { return whole_ ? &*whole_ : nullptr; }

  /// Describes this run. Throws if the file holds results that its rows must not join.
  void begin(Results description);

  /// Marks these rows of the file as ones to measure again. Each stays until a new one replaces it.
  void outdate(const std::set<LayerRange>& layers, const std::set<LayerRange>& ranges);

  void drop_refined_ranges();

  void put(RowUpdates updates);
  void put_hand_over(std::vector<HandOver> costs) { own_.runtime.hand_over = std::move(costs); }
  void put_collectives(std::vector<CollectiveTimes> times) {
    own_.runtime.collectives = std::move(times);
  }
  void put_reference(double seconds) { own_.runtime.reference_s = seconds; }
  void put_trial(std::vector<TrialSamples> samples) { own_.trial = std::move(samples); }
  void put_timeline(Timeline timeline) { own_.timeline = std::move(timeline); }

  void save();
  void save(RowUpdates updates) {
    put(std::move(updates));
    save();
  }
  /// For a run with nothing to measure: saves only if it has labels or a structure that the file
  /// lacks.
  void save_description();

 private:
  /// Saves what `change` makes of the file with this run's results laid over it.
  void save_with(const std::function<void(Results&)>& change);
  Results merged() const;
  void read_if_changed();
  /// False if there is no file, or it describes another run but has no measurements; throws if it
  /// has.
  bool fits_saved() const;

  std::string name_;
  OutputFile file_;
  std::string saved_hash_;
  int degree_;
  std::optional<Results> whole_;
  Results own_;
  Results outdated_;  // its rows come back if those that replace them fail
};

/// Saves soon after a change, but so seldom that saving stays a tenth of the run.
class SavePacer {
 public:
  using Seconds = std::chrono::duration<double>;

  /// A change waits for `delay`, so that later ones are saved with it.
  SavePacer(std::function<void()> save, Seconds delay) : save_(std::move(save)), delay_(delay) {}

  void note_change();
  /// Saves if that falls due within `margin`, or has been due for as long if that is negative. Once
  /// the run is interrupted, everything is due.
  void save_if_due(Seconds margin = Seconds(0));
  /// Saves whatever is new.
  void save();

  /// Runs `work`, and saves after it even if it throws.
  void saving(const std::function<void()>& work);

 private:
  using Clock = std::chrono::steady_clock;

  std::function<void()> save_;
  Seconds delay_;
  Seconds rest_{0};  // between two saves
  Clock::time_point last_save_;
  std::optional<Clock::time_point> oldest_change_;
};

}  // namespace shardprof
