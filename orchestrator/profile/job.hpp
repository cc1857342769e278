#pragma once

#include <set>
#include <vector>

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/profile/executor.hpp"
#include "orchestrator/profile/stopping.hpp"
#include "orchestrator/results/results.hpp"

namespace shardprof {

/// The passes of a job under one of its further workloads.
struct Series {
  Workload workload;
  Samples samples;
  // Of the job's latest worker:
  bool warm = false;
  std::uint64_t peak_bytes = 0;
  double last_turn_s = 0;
  std::optional<PassTime> untimed;  // It is that of its warm-up, until a sample can vouch for it.
};

/// What a layer has from its pool. The samples are those of all its layers, in the order taken.
struct Pooled {
  Pool pool;
  Samples samples;
  std::vector<Series> others;
};

void add_sample(Samples& samples, const PassTime& time);

/// One range to measure in one worker: under a main workload, and in generation under others too.
struct Job {
  enum class State { waiting, running, done, failed, blocked };

  LayerRange range;
  Workload workload;
  bool as_layer = false;  // its row goes in `profile_data`
  bool as_range = false;  // in `ranges`; a range of one layer can be both
  Samples samples;
  std::vector<Series> others;

  State state = State::waiting;
  std::optional<Group> group;
  std::optional<Pooled> pooled;  // It counts only once the job is done.
  double last_turn_s = 0;        // 0 before the first

  // Of its latest worker:
  bool warm = false;
  std::vector<double> warmups_s;
  std::size_t older_samples = 0;
  std::optional<double> first_pass_s;
  std::optional<FirstPrompt> first_prompt;
  std::vector<double> entries_s;  // These are of the main workload's timed passes.
  bool led_in = false;
  msg::Loaded loaded;
  PassMemory memory;
  std::optional<std::uint64_t> lone_rss_bytes;  // Its peak before any pass for several users.
  std::vector<TensorInfo> inputs;
  std::vector<TensorInfo> outputs;
  std::string backward_failure;
  std::optional<msg::Released> released;

  void start(const msg::Loaded& by_worker, std::vector<TensorInfo> given);
  /// A timed pass becomes a sample unless it was disturbed.
  void add_pass(PassOutcome outcome, bool timed);
  /// The same for one of `others`.
  void add_pass(Series& series, const PassOutcome& outcome, bool timed);
  /// The main one first.
  std::vector<Workload> workloads() const;
  /// These count the workloads in that order.
  const Samples& samples_at(std::size_t index) const {
    return index == 0 ? samples : others[index - 1].samples;
  }
  bool is_pooled() const { return pooled && state == State::done; }
  // These give the row its times.
  const Samples& counted_samples() const { return is_pooled() ? pooled->samples : samples; }
  const std::vector<Series>& counted_others() const {
    return is_pooled() ? pooled->others : others;
  }
  bool is_full(const StoppingRule& rule) const;
  /// The median of the latest worker's samples; empty if it has none.
  std::optional<double> latest_time_s() const;
};

struct Modes {
  bool individual = false;
  bool cumulative = false;
  bool range = false;
  std::vector<LayerRange> more_ranges;
};

/// The jobs that those modes ask for, in the order in which to run them. Those that are complete in
/// `earlier` are left out, and those that it has begun keep their samples. A row that is
/// `same_as` another does not count.
std::vector<Job> plan_jobs(const Modes& modes, const LayerRange& layers,
                           const std::vector<Workload>& workloads, const Results* earlier);

/// Those that any of the jobs loads.
std::set<int> layers_of(const std::vector<Job>& jobs);

/// The row for what a job has measured so far.
Row row_of(const Job& job, const LayerFolder& model, const StoppingRule& rule,
           std::optional<std::uint64_t> idle_worker_bytes);

}  // namespace shardprof
