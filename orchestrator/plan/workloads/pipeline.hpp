// A pipeline is a workload on a scenario's hosts. Each workload is a subclass, which chooses the
// stages, names the figures that describe them, and tells `verify` what to run. Nothing outside
// this folder asks which workload it has.
#pragma once

#include <memory>

#include "common/messages.hpp"
#include "orchestrator/plan/certainty.hpp"
#include "orchestrator/plan/formats/consumer_plan.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/search/planner.hpp"
#include "orchestrator/plan/server/load.hpp"

namespace shardprof {

/// One line of a plan's summary, and the keys that say the same in its JSON. A line with no title
/// is only in the JSON.
struct SummaryLine {
  std::string title;
  std::string text;
  Json values = Json::object();
};

using SummaryLines = std::vector<SummaryLine>;

/// How a plan compares with giving each host as many layers as the next.
struct Gain {
  int hosts = 0;
  bool fits = true;
  double even_s = 0;
  double share = 0;  // The plan's throughput over the even split's, less 1.
  std::optional<double>
      noise;  // The share that the uncertainty of the layers' times could explain.
  bool is_within_limits = true;
};

struct EvenSplit {
  Stages stages;
  Gain gain;
  Json values;  // Its own figures, for the JSON.
};

/// The values of a prediction or a measurement by their keys, as `verify` prints them in JSON.
/// Those of each stage are in the list "stages". A measurement has the samples of its main times
/// too.
using Figures = Json;

/// Names one of the values in `Figures`.
struct Metric {
  std::string key;
  std::string name;
  std::string (*format)(double) = format_seconds;
  // Only a main time, which a run samples, has these:
  std::string subject;   // For example, "the first token".
  std::string interval;  // It follows an interval, as in "for the first token".
};

/// What a run repeats: a microbatch, a step, or all the conversations.
struct RunUnit {
  double seconds = 0;
  int least = 1;  // The fewest and the most that are timed, unless the user gives a number.
  int most = 1;
  bool overlaps = false;  // Several are in the pipeline at once, so each round has to fill it.
};

/// `verify` runs in rounds, between which it times the baselines and the reference.
struct RunRound {
  int timed = 0;
  bool is_cold = true;  // The stages have just been loaded.
  int queues_per_link = 1;
  msg::Tokens prompts;
};

/// Has what each stage has reported, for each round of a run.
using Streams = std::vector<std::vector<msg::Streamed>>;

/// How good a plan is, beside one of another layout. More is better.
struct Merit {
  double value = -unlimited;
  std::string text;

  /// By more than a profile can tell.
  bool beats(const Merit& other) const {
    return value > other.value + (other.value == -unlimited ? 0 : 0.01 * std::abs(other.value));
  }
};

/// On one machine they are copies in memory, and count for nothing.
enum class Transfers { free, as_planned };

/// What a user can ask for that not every workload or runtime offers.
enum class Capability {
  run,
  emit,
  run_emitted,
  refine,
  fleet,
  devices,
  libraries,
  steps,
  text,
  inputs
};

class Pipeline {
 public:
  Pipeline(PlanRequest asked, Scenario hosts);
  Pipeline(const Pipeline&) = default;
  Pipeline& operator=(const Pipeline&) = delete;
  virtual ~Pipeline() = default;
  virtual std::unique_ptr<Pipeline> copy() const = 0;

  /// Says why for each capability that it lacks.
  virtual std::map<Capability, std::string> obstacles() const;
  bool can(Capability what) const { return !obstacles().contains(what); }
  /// Throws `UsageError` if it cannot.
  void require(Capability what) const;

  // One of these gives it its stages.

  /// Finds the best plan. If there is none it throws, and says what would fit.
  virtual void search() = 0;
  virtual void adopt(const Stages& stages) = 0;
  /// After `adopt`, takes over the choices beside the stages that a saved plan has made.
  virtual void restore(const yaml::Node& /*saved*/) {}

  // These describe the plan.

  virtual PipelineCost cost(Period period) const;
  /// Returns the time that the plan makes as short as it can, and that its bound is on.
  virtual double objective_s(const Stages& stages) const = 0;
  virtual std::string objective_name() const = 0;
  virtual double samples_per_s() const = 0;
  virtual Merit merit() const;
  virtual EvenSplit even_split() const = 0;
  /// Throws if the plan falls short of what was asked, and says what it can do.
  virtual void check() const {}
  /// Returns what it does as a server. Throws `UsageError` for a workload that has no requests.
  virtual Load load() const;
  /// Returns the rest of the heading, such as "batch 8".
  virtual std::string description() const = 0;
  virtual std::string tables(const Style& style) const;
  virtual Json stage_values(std::size_t stage, const StageCost& cost) const;
  virtual SummaryLines speed() const = 0;
  virtual SummaryLines room() const;
  virtual SummaryLines gain() const;
  /// Returns the interval of each of its times on those hosts, under such a key as
  /// "tpot_interval_s".
  virtual Json intervals(const Problem& problem) const;
  virtual ConsumerPlan for_consumer(const std::string& format) const;
  virtual std::vector<std::string> warnings() const { return {}; }
  /// Returns what the runner of emitted stages must know.
  virtual Json emitted_values() const { return {{"batch_size", scenario.batch_size}}; }

  std::string heading() const;
  /// For a plan that has a bound, says how far it may be from the best.
  std::string describe_gap() const;
  /// Describes those `intervals`. It is empty if the profile has too few samples.
  std::string describe_intervals(const Json& intervals) const;

  // These are for `verify`.

  /// The last main time decides the throughput.
  virtual std::vector<Metric> metrics() const = 0;
  virtual std::vector<Metric> stage_metrics(const Figures& predicted_stage) const = 0;
  /// Whether only one stage works at a time, so that all may share the same cores.
  virtual bool takes_turns() const { return false; }
  /// Gives every user that prompt. It comes before the stages are chosen.
  virtual void take_prompt(const std::vector<std::int64_t>& /*ids*/) {}
  virtual msg::Tokens prompts(const Manifest& /*model*/) const { return {}; }
  /// Returns the plan that the runtime would make by itself, if that is another and can be run.
  virtual std::unique_ptr<Pipeline> runtimes_own() const { return nullptr; }
  /// Returns what our own workers face where the stages run.
  virtual Problem as_run(Transfers transfers, bool is_one_machine) const;
  /// Says in which ways the run differs from the plan.
  virtual std::vector<std::string> run_notes(Transfers transfers) const;
  virtual Figures predict(const Problem& as_run, Period period) const = 0;
  virtual RunUnit unit(const Figures& predicted) const = 0;
  virtual msg::Stream stream(const Problem& as_run, const RunRound& round) const = 0;
  virtual Figures measure(const Streams& rounds) const = 0;
  /// Whether the times of all its stages come with that of `msg::TimeReference`.
  bool has_reference() const;
  /// Predicts again for hosts that have changed as their time for the reference has. Each round has
  /// one such time for each host.
  Figures predict_after_drift(Problem as_run, const std::vector<std::vector<double>>& rounds) const;
  /// Its text says what was timed, and whether what was checked does `match`. `checked` has what
  /// the check found.
  virtual SummaryLine outcome(int timed, const Figures& measured, const Json& checked,
                              const std::string& match) const = 0;
  virtual std::string describe_mismatch() const = 0;

  PlanRequest request;
  Scenario scenario;  // Once there are stages, its problem has the memory that they need.
  Plan plan;
  bool is_unproved = false;        // Nothing is proved of the stages, as when the user chose them.
  std::vector<std::string> notes;  // On how the plan was chosen.

 protected:
  /// Compares the bottlenecks.
  EvenSplit even_bottleneck(const Problem& problem) const;
  /// The table of stages, with the time of a prompt and the cache too if `prefill` is given.
  std::string stages_table(const Style& style, const PipelineCost* prefill) const;
  SummaryLine interval_line() const;
  /// Notes the ties, and with `reason` the hosts that are left idle.
  void note_choice(const std::optional<std::string>& reason);
  // These give the figures that every workload has.
  Figures predicted_stages(const Problem& problem, const PipelineCost& cost) const;
  Figures measured_stages(const Streams& rounds) const;
};

/// Picks one list of samples from what a stage has reported. These join the lists of all rounds.
using SamplesIn = std::function<std::vector<double>(const msg::Streamed&)>;
std::vector<double> all_samples(const Streams& rounds, std::size_t stage,
                                const SamplesIn& samples_in);
double median_of(const Streams& rounds, std::size_t stage, const SamplesIn& samples_in);
/// Records a main time, with its samples. It is NaN if there are none.
double record_time(Figures& figures, const std::string& key, const std::vector<double>& samples_s);

Json interval_json(const std::optional<Interval>& interval);
/// It is null for an unlimited amount.
Json bytes_json(double bytes);
std::string describe_gain(const Gain& gain);
/// Stands in place of a speed, for results of a stand-in.
std::string describe_stand_in(const Results& profile);
std::string rate_text(double per_s, const char* unit);
/// It rounds down, so that a user who types the rate is within it.
std::string requests_text(double per_s);
inline std::string throughput_text(double per_s) { return rate_text(per_s, "samples"); }
inline std::string token_rate_text(double per_s) { return rate_text(per_s, "tokens"); }

}  // namespace shardprof
