#pragma once

#include <set>

#include "orchestrator/results/save_pacer.hpp"
#include "orchestrator/results/store.hpp"
#include "orchestrator/terminal/console.hpp"

namespace shardprof::fleet {

/// Puts what the hosts have measured into their results files.
class RowKeeper {
 public:
  explicit RowKeeper(Console& console) : console_(console) {}

  /// A finished row or a failure is on disk when this returns: once a rank has died, MPI may end
  /// this process inside any call, with no signal first. A row is announced only then.
  void hear(const std::string& host, ResultsStore& store, News news);
  /// Saves unfinished rows, but while passes are being timed on this machine only if overdue.
  void save_if_due(bool is_quiet);
  /// Runs `work`, and saves after it even if it throws.
  void saving(const std::function<void()>& work) { pacer_.saving(work); }

  bool has_failures() const { return has_failures_; }

 private:
  void save();

  Console& console_;
  std::set<ResultsStore*> changed_;
  std::set<std::pair<std::string, LayerRange>> finished_;  // by host
  bool has_failures_ = false;
  SavePacer pacer_{[this] { save(); }, SavePacer::Seconds(0)};
};

}  // namespace shardprof::fleet
