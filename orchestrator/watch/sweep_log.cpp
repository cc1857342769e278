#include "orchestrator/watch/sweep_log.hpp"

namespace shardprof {

std::int64_t system_clock_ns() {
  return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

std::size_t SweepLog::add_track(const LayerRange& layers, int pid) {
  tracks_.push_back({layers, pid});
  return tracks_.size() - 1;
}

void SweepLog::add_events(std::size_t track, const std::vector<OpEvent>& events) {
  if (keeps_history_) tracks_[track].events = events;
}

SweepLog::Turn SweepLog::turn() const {
  const std::scoped_lock lock(mutex_);
  return turn_;
}

SweepLog::Entered::Entered(SweepLog& log, std::size_t track, const char* phase) {
  Track& own = log.tracks_[track];
  if (log.keeps_history_) kept_ = &own.phases.emplace_back(Phase{phase, system_clock_ns()});
  const std::scoped_lock lock(log.mutex_);
  log.turn_ = {own.layers, own.pid, phase};
}

SweepLog::Entered::~Entered() {
  if (kept_ != nullptr) kept_->end_ns = system_clock_ns();
}

}  // namespace shardprof
