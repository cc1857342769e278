#include "orchestrator/sweep/progress.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

const char* verb(Step::Kind kind) {
  switch (kind) {
    case Step::Kind::feed:
      return "making inputs with";
    case Step::Kind::load:
      return "loading";
    case Step::Kind::warm_up:
      return "warming up";
    default:
      return "timing";
  }
}

}  // namespace

std::optional<double> remaining_seconds(const std::vector<Job>& jobs, const StoppingRule& rule,
                                        double start_s) {
  double known_s = 0;
  int known_layers = 0;
  for (const Job& job : jobs) {
    known_s += job.last_turn_s;
    if (job.last_turn_s > 0) known_layers += job.range.size();
  }
  if (known_layers == 0) return std::nullopt;
  const auto turn_s = [&](const Job& job) {
    return job.last_turn_s > 0 ? job.last_turn_s : known_s / known_layers * job.range.size();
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

void Progress::show(const Step& step) {
  const Clock::time_point now = Clock::now();
  if (load_began_) {
    loading_ += now - *load_began_;
    ++loads_;
  }
  load_began_ = step.kind == Step::Kind::load ? std::optional(now) : std::nullopt;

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
  const int width = std::clamp(style.columns - 50, 0, 30);
  line.resize(std::min<std::size_t>(line.size(), std::max(style.columns - width - 4, 0)));
  console_.set_status("[" + style.cyan(style.bar(fraction, width)) + "] " + line);
}

void Progress::finished(const Job& job) {
  if (console_.style().terminal || lines_ != Lines::per_row) return;
  console_.note(fmt::format("{}: {}, {}", to_string(job.range),
                            format_seconds(summarise(job.samples.total_s).p50),
                            format_bytes(static_cast<double>(job.loaded.memory_bytes))));
}

}  // namespace shardprof
