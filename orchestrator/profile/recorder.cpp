#include "orchestrator/profile/recorder.hpp"

#include <algorithm>
#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

const char* verb(SweepAction::Kind kind) {
  switch (kind) {
    case SweepAction::Kind::feed:
      return "making inputs with";
    case SweepAction::Kind::load:
      return "loading";
    case SweepAction::Kind::warm_up:
      return "warming up";
    default:
      return "timing";
  }
}

using Seconds = SavePacer::Seconds;
constexpr Seconds save_delay{1};

}  // namespace

std::optional<double> remaining_seconds(const std::vector<Job>& jobs, const StoppingRule& rule,
                                        double start_s) {
  double known_s = 0;
  int known_layers = 0;
  for (const Job& job : jobs) {
    known_s += job.round_s();
    if (job.round_s() > 0) known_layers += job.range.size();
  }
  if (known_layers == 0) return std::nullopt;
  const auto turn_s = [&](const Job& job) {
    return job.round_s() > 0 ? job.round_s() : known_s / known_layers * job.range.size();
  };
  const auto is_left = [](const Job& job) {
    return job.state == Job::State::waiting || job.state == Job::State::running;
  };
  double round_s = 0;
  for (const Job& job : jobs) round_s += is_left(job) ? turn_s(job) : 0;
  const int samples = expected_samples(round_s, rule);

  double seconds = 0;
  for (const Job& job : jobs) {
    if (!is_left(job)) continue;
    const bool waiting = job.state == Job::State::waiting;
    const int warmed = waiting ? 0 : static_cast<int>(job.warmups_s.size());
    const int passes =
        std::max(0, samples - static_cast<int>(job.samples.total_s.size())) +
        (waiting || !job.warm ? std::max(0, expected_warmup_passes(rule) - warmed) : 0);
    seconds += turn_s(job) * passes + (waiting ? start_s : 0);
  }
  return seconds;
}

Progress::Progress(const std::vector<Job>& jobs, const StoppingRule& rule, Console& console,
                   Lines lines)
    : jobs_(jobs), rule_(rule), console_(console), lines_(lines) {}

void Progress::show(const SweepAction& step) {
  const Clock::time_point now = Clock::now();
  if (load_began_) {
    loading_ += now - *load_began_;
    ++loads_;
  }
  load_began_ = step.kind == SweepAction::Kind::load ? std::optional(now) : std::nullopt;

  const Style& style = console_.style();
  if (last_shown_ && now - *last_shown_ < Seconds(style.terminal ? 0.2 : 10)) return;
  last_shown_ = now;
  const double elapsed = Seconds(now - began_).count();
  const std::optional<double> left =
      remaining_seconds(jobs_, rule_, loading_.count() / std::max(loads_, 1));
  const double fraction = left ? elapsed / (elapsed + *left) : 0;
  std::string line =
      fmt::format("{:3.0f}%  ETA {}  {} {}", 100 * fraction, left ? format_clock(*left) : "-:--",
                  verb(step.kind), to_string(step.range));
  if (!style.terminal) {
    if (lines_ != Lines::none) console_.note(line);
    return;
  }
  // A line that wraps cannot be redrawn.
  const int columns = style.columns - Console::clock_columns;
  const int width = std::clamp(columns - 50, 0, 30);
  line.resize(std::min<std::size_t>(line.size(), std::max(columns - width - 4, 0)));
  console_.set_status("[" + style.cyan(style.bar(fraction, width)) + "] " + line);
}

void Progress::finished(const Job& job) {
  if (console_.style().terminal || lines_ != Lines::per_row) return;
  console_.note(fmt::format("{}: {}, {}", to_string(job.range),
                            format_seconds(summarise(job.samples.total_s).p50),
                            format_bytes(static_cast<double>(job.loaded.memory_bytes))));
}

Recorder::Recorder(const std::vector<Job>& jobs, const StoppingRule& rule, Hooks hooks,
                   Progress::Lines lines, Console& console)
    : hooks_(std::move(hooks)),
      progress_(jobs, rule, console, lines),
      console_(console),
      pacer_([this] { save(); }, save_delay) {}

void Recorder::starting(const SweepAction& step) {
  // A save during a timed pass would disturb it, so one that would fall due then is made now.
  const bool unknown_length = step.kind == SweepAction::Kind::time && step.expected_s == 0;
  pacer_.save_if_due(unknown_length ? 0.75 * save_delay : Seconds(step.expected_s));
  hooks_.between_steps();
  progress_.show(step);
}

void Recorder::measured(const Job& job) {
  if (!hooks_.addition.empty() && job.state != Job::State::done) return;
  if (!job.backward_failure.empty()) return;
  changed_.insert(&job);
  pacer_.note_change();
}

void Recorder::finished(const Job& job) {
  if (!job.backward_failure.empty()) failed({job.range, job.backward_failure});
  measured(job);
  progress_.finished(job);
}

void Recorder::failed(const RowUpdates::Failed& failure) {
  const auto& [range, cause, too_large] = failure;
  ++failures_;
  if (!hooks_.addition.empty()) {
    console_.error(
        fmt::format("the {} of {} failed: {}", hooks_.addition, to_string(range), cause));
    return;
  }
  console_.error(to_string(range) + " failed: " + cause);
  failed_.push_back(failure);
  pacer_.note_change();
}

void Recorder::over_budget(const LayerRange& range, const Footprint& needed) {
  if (!hooks_.addition.empty() || std::exchange(warned_of_budget_, true)) return;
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
  RowUpdates updates{.failures = std::exchange(failed_, {})};
  for (const Job* job : std::exchange(changed_, {})) {
    for (const bool as_layer : {true, false}) {
      if (!(as_layer ? job->as_layer : job->as_range)) continue;
      if (auto row = hooks_.make_row(*job, as_layer))
        updates.rows.push_back({job->range, as_layer, std::move(*row)});
    }
  }
  hooks_.save(std::move(updates));
}

}  // namespace shardprof
