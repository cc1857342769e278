#include "orchestrator/results/save_pacer.hpp"

#include <ctime>

#include "orchestrator/io/signals.hpp"

namespace shardprof {

void SavePacer::note_change() {
  if (!oldest_change_) oldest_change_ = Clock::now();
}

void SavePacer::save_if_due(Seconds margin) {
  if (!oldest_change_) return;
  const auto due = std::max(*oldest_change_ + delay_, last_save_ + rest_);
  if (is_interrupted() || Clock::now() + margin >= due) save();
}

void SavePacer::save() {
  constexpr int work_per_save = 10;
  if (!oldest_change_) return;
  // CPU time is the measure, as one slow disk write or a suspension says nothing of the next save.
  const std::clock_t start = std::clock();
  save_();
  oldest_change_.reset();
  last_save_ = Clock::now();
  rest_ = work_per_save * Seconds(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
}

void SavePacer::saving(const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    save();
    throw;
  }
  save();
}

}  // namespace shardprof
