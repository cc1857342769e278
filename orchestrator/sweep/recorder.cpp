#include "orchestrator/sweep/recorder.hpp"

#include <fmt/format.h>

#include <ctime>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/signals.hpp"

namespace shardprof {

Recorder::Recorder(ResultsStore& store, std::function<Row(const Job&)> make_row, Progress& progress,
                   Console& console)
    : store_(store), make_row_(std::move(make_row)), progress_(progress), console_(console) {}

void Recorder::starting(const Step& step) {
  // A save during a timed pass would disturb it, so one that would fall due then is made now.
  const bool unknown_length = step.kind == Step::Kind::time && step.expected_s == 0;
  save_if_older_than(unknown_length ? interval_ / 4 : interval_ - Seconds(step.expected_s));
  progress_.show(step);
}

void Recorder::measured(const Job& job) {
  changed_.insert(&job);
  note_change();
}

void Recorder::finished(const Job& job) {
  measured(job);
  progress_.finished(job);
}

void Recorder::failed(const LayerRange& range, const std::string& cause) {
  ++failures_;
  console_.error(to_string(range) + " failed: " + cause);
  store_.put_failure(range, cause);
  note_change();
}

void Recorder::over_budget(const LayerRange& range, const Footprint& needed) {
  if (std::exchange(warned_of_budget_, true)) return;
  const std::string on_device = format_bytes(static_cast<double>(needed.device_bytes));
  console_.warning(fmt::format(
      "{} alone takes {}{}, more than the memory budget; such layers are timed one at a time, "
      "which is less even. Raise --memory-budget{}, or lower -b",
      to_string(range), format_bytes(static_cast<double>(needed.host_bytes)),
      needed.device_bytes > 0 ? " and " + on_device + " on the device" : "",
      needed.device_bytes > 0 ? " or --device-memory-budget" : ""));
}

void Recorder::save_if_overdue() {
  save_if_older_than(is_interrupted() ? Seconds(0) : interval_ * 1.5);
}

void Recorder::save() {
  if (!oldest_change_) return;
  const std::clock_t start = std::clock();
  for (const Job* job : changed_) {
    const Row row = make_row_(*job);
    if (job->as_layer) store_.put_layer(job->range.first, row);
    if (job->as_range) store_.put_range(job->range, row);
  }
  changed_.clear();
  store_.save();
  oldest_change_.reset();
  // A very large file is saved less often, so that saving stays a tenth of the run. CPU time is
  // the measure, as one slow disk write or a suspension says nothing of the next save.
  const Seconds cost(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  interval_ = std::max(Seconds(1), 10 * cost);
}

void Recorder::note_change() {
  if (!oldest_change_) oldest_change_ = Clock::now();
}

void Recorder::save_if_older_than(Seconds age) {
  if (oldest_change_ && Clock::now() - *oldest_change_ >= age) save();
}

}  // namespace shardprof
