#include "orchestrator/profile/recorder.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <numeric>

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

template <typename Passes>
int lacking(int wanted, const Passes& done) {
  return std::max(0, wanted - static_cast<int>(done.size()));
}

int warmups_left(const Job& job, const StoppingRule& rule) {
  if (job.state == Job::State::waiting) return expected_warmup_passes(rule);
  return job.warm ? 0 : lacking(expected_warmup_passes(rule), job.warmups_s);
}

}  // namespace

std::optional<double> remaining_seconds(const std::vector<Job>& jobs, const StoppingRule& rule,
                                        double start_s) {
  std::vector<double> layer_s;  // the mean turn under each workload
  int known_layers = 0;
  for (const Job& job : jobs) {
    if (job.last_turn_s == 0) continue;
    known_layers += job.range.size();
    layer_s.resize(std::max(layer_s.size(), job.others.size() + 1));
    layer_s[0] += job.last_turn_s;
    for (std::size_t i = 0; i < job.others.size(); ++i) layer_s[i + 1] += job.others[i].last_turn_s;
  }
  if (known_layers == 0) return std::nullopt;
  for (double& seconds : layer_s) seconds /= known_layers;
  const auto turn_s = [&](const Job& job, std::size_t workload) {
    if (workload > job.others.size()) return 0.0;
    const double own_s = workload == 0 ? job.last_turn_s : job.others[workload - 1].last_turn_s;
    // Of equal layers, only a few take a further workload, unless the passes are counted.
    const bool will_run = workload == 0 || rule.iterations;
    return own_s > 0 || !will_run ? own_s : layer_s[workload] * job.range.size();
  };
  std::vector<const Job*> left;
  std::vector<double> round_s(layer_s.size());
  for (const Job& job : jobs) {
    if (job.state != Job::State::waiting && job.state != Job::State::running) continue;
    left.push_back(&job);
    for (std::size_t i = 0; i < round_s.size(); ++i) round_s[i] += turn_s(job, i);
  }
  const double all_s = std::reduce(round_s.begin(), round_s.end());

  double seconds = 0;
  for (const Job* job : left) {
    const bool waiting = job->state == Job::State::waiting;
    const int rounds = expected_samples(job->samples.total_s.size(), all_s, rule);
    seconds +=
        turn_s(*job, 0) * (warmups_left(*job, rule) + lacking(rounds, job->samples.total_s)) +
        (waiting ? start_s : 0);
    for (std::size_t i = 1; i <= job->others.size() && i < round_s.size(); ++i) {
      const Series& series = job->others[i - 1];
      const int wanted = rule.iterations.value_or(least_samples);
      seconds +=
          turn_s(*job, i) * (lacking(wanted, series.samples.total_s) + (series.warm ? 0 : 1));
    }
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
                            format_seconds(summarise(job.counted_samples().total_s).p50),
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

void Recorder::sampled(const std::map<const Job*, RangeWorker*>& layers) {
  if (!hooks_.before_release) return;
  pacer_.save();
  Rows rows;
  std::vector<RangeWorker*> workers;
  for (const auto& [job, worker] : layers) {
    Job done = *job;
    done.state = Job::State::done;
    rows[job->range] = hooks_.make_row(done, true).value();
    workers.push_back(worker);
  }
  hooks_.before_release(std::move(rows), workers);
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
