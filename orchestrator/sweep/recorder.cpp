#include "orchestrator/sweep/recorder.hpp"

#include <fmt/format.h>

#include "orchestrator/io/numbers.hpp"

namespace shardprof {
namespace {

using Seconds = SavePacer::Seconds;
constexpr Seconds save_delay{1};

}  // namespace

Recorder::Recorder(Hooks hooks, Progress& progress, Console& console)
    : hooks_(std::move(hooks)),
      progress_(progress),
      console_(console),
      pacer_([this] { save(); }, save_delay) {}

void Recorder::starting(const Step& step) {
  // A save during a timed pass would disturb it, so one that would fall due then is made now.
  const bool unknown_length = step.kind == Step::Kind::time && step.expected_s == 0;
  pacer_.save_if_due(unknown_length ? 0.75 * save_delay : Seconds(step.expected_s));
  hooks_.between_steps();
  progress_.show(step);
}

void Recorder::measured(const Job& job) {
  changed_.insert(&job);
  pacer_.note_change();
}

void Recorder::finished(const Job& job) {
  measured(job);
  progress_.finished(job);
}

void Recorder::failed(const LayerRange& range, const std::string& cause) {
  ++failures_;
  console_.error(to_string(range) + " failed: " + cause);
  failed_.push_back({range, cause});
  pacer_.note_change();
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

void Recorder::save_if_overdue() { pacer_.save_if_due(-save_delay / 2); }

void Recorder::save() {
  News news{.failures = std::exchange(failed_, {})};
  for (const Job* job : std::exchange(changed_, {})) {
    const Row row = hooks_.make_row(*job);
    if (job->as_layer) news.rows.push_back({job->range, true, row});
    if (job->as_range) news.rows.push_back({job->range, false, row});
  }
  hooks_.save(std::move(news));
}

}  // namespace shardprof
