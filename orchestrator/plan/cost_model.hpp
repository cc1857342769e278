// What the planner is asked, and what a stage costs. docs/planning.md has the cost model.
#pragma once

#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/plan/training_cost.hpp"
#include "orchestrator/results/curves.hpp"
#include "orchestrator/results/results.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {

constexpr double unlimited = std::numeric_limits<double>::infinity();

/// One layer on one type of host.
struct LayerCost {
  double time_s = 0;
  std::optional<double> noise_s;  // how far `time_s` may be off
  double copy_in_s = 0;           // paid only by a stage that starts with it ...
  double copy_out_s = 0;          // ... or ends with it
  std::optional<QueuedTime> queued;
  std::uint64_t weights_bytes = 0;
  SharedWeights shared_weights;
  std::uint64_t unused_bytes = 0;  // the part of the weights that no pass reads
  double peak_bytes = 0;           // beyond weights and inputs
  double input_bytes = 0;          // held during its pass, unless they lie in the stage's buffers
  // A process keeps these after the pass, and the next layer uses them again:
  double overhead_bytes = 0;
  double gap_bytes = 0;  // that its freed input leaves in the heap
  // In generation:
  double cache_bytes = 0;
  Curves curves;  // from which its times and sizes follow for any workload
  std::vector<Factor> factors;
  std::vector<double> prefill_variation;
  // Factors on its time; see results/corrections.hpp.
  Line sharing;
  std::vector<double> variation;
  std::array<double, 2> errors{};
  TrainingCost training;

  bool operator==(const LayerCost&) const = default;
};

/// Several layers that were measured together.
struct RangeCost {
  double time_s = 0;
  Curves curves;
  std::vector<double> variation;
  std::vector<double> prefill_variation;

  bool operator==(const RangeCost&) const = default;
};

/// All that makes one host better than another.
struct Capacity {
  double memory_bytes = unlimited;
  double bytes_per_s = unlimited;
  double latency_s = 0;
  double runtime_bytes = 0;
  std::vector<LayerCost> layers;
  std::map<LayerRange, RangeCost> ranges;
  // What a stage spends on handing a value over, by its bytes:
  Line sending_s;
  Line receiving_s;
  double drift = 0;          // of the machine's speed, between groups of layers
  double reserve_bytes = 0;  // that the device has beyond `memory_bytes`
  int skipped = 0;           // So many of the model's first layers are left out of `layers`.

  /// Layers count from 1.
  const LayerCost& layer(int number) const { return layers[number - 1 - skipped]; }
  void set_hand_over(const std::vector<HandOver>& costs);
  /// This host's end of a transfer, which takes as long as its slower end.
  double transfer_s(double bytes) const;
  /// The same for adding up a gradient of that size with one other stage.
  double exchange_s(double bytes) const;
  bool operator==(const Capacity&) const = default;
};

struct HostType {
  std::string name;
  std::vector<std::string> hosts;
  Capacity capacity;
};

/// How many copies of its input and of its output a stage holds.
struct Buffers {
  int in = 0;
  int out = 0;
  int in_of_first = 0;
  int out_of_last = 0;
};

struct Stage {
  std::size_t type = 0;
  std::string host;
  LayerRange layers;

  bool operator==(const Stage&) const = default;
};

using Stages = std::vector<Stage>;

enum class Recompute { where_needed, always, never };

/// A step of training.
struct Step {
  Schedule schedule = Schedule::one_f_one_b;
  int microbatches = 1;  // through each replica
  int replicas = 1;
  Recompute recompute = Recompute::where_needed;
  std::optional<std::set<int>> recomputing;  // in its place, the stages that do, from 0
  int stages_per_host = 1;

  StepShape shape(std::size_t stages) const {
    return {schedule, microbatches, static_cast<int>(stages) / stages_per_host, stages_per_host};
  }
  StepSimulator simulator() const { return {schedule, microbatches, stages_per_host}; }
};

/// Trained weights that the same layers all hold.
struct TiedWeights {
  std::vector<int> layers;
  double gradient_bytes = 0;
  std::vector<std::string> names;

  /// Returns the numbers of those that hold them, from 0.
  std::vector<std::size_t> stages_among(const Stages& stages) const;
};

Holders hosts_of(const std::vector<std::size_t>& stages, const StepShape& step);

struct Problem {
  std::vector<HostType> types;
  /// Of one batch. Entry k is what leaves layer k, so entry 0 is the model's input.
  std::vector<double> cut_bytes;
  Buffers buffers;
  /// The layers after which a stage may end, in order and with the last. Empty: all.
  std::vector<int> ends;
  int most_stages = std::numeric_limits<int>::max();
  // In generation:
  std::vector<double> token_bytes;   // as `cut_bytes`, of one token
  std::vector<double> prompt_bytes;  // A prompt sends these too, whatever its length.
  std::vector<double> slot_bytes;    // the same of the largest pass, for which the queues have room
  std::optional<double> return_bytes;  // from the last stage to the first
  bool is_one_machine = false;         // the hosts are its cores, and slow each other down
  double most_at_once = unlimited;     // of the stages, as far as the schedule has work for them
  // In training:
  std::optional<Step> step;
  std::vector<double> gradient_bytes;  // as `cut_bytes`, of what comes back
  std::vector<TiedWeights> tied;

  int layers() const { return static_cast<int>(cut_bytes.size()) - 1; }
  /// 0, then the layers after which a stage may end.
  std::vector<int> cuts() const;
  /// Also within `most_stages`.
  int usable_hosts() const;
  /// The stages go round the hosts so many times.
  int stages_per_host() const { return step ? step->stages_per_host : 1; }
  /// Returns how many hosts so many stages take. Stage i is on the host of stage i % that.
  std::size_t hosts_for(std::size_t stages) const { return stages / stages_per_host(); }
};

/// Throws `Error` if so many kinds of host, of which so many are GPUs, are too many for the cuts.
void check_plan_size(std::size_t cuts, std::size_t kinds, std::size_t overlapping_kinds);

/// Returns the problem with only the layers that those stages run, which is quick to copy and to
/// change. It serves for no other stages.
Problem narrowed_to(const Problem& problem, const Stages& stages);

/// Each stage's first and last layer, as in "1,24,25,48".
std::string partition_text(const Stages& stages);

/// The period of the profile's rounds to take the machine's speed from. With none, the medians
/// count.
using Period = std::optional<std::size_t>;

/// The cost model: the time and memory of a range of layers on a type of host. The searches, the
/// tables and `verify` all ask it. The range grows, so that a search can try each end in turn.
class StageModel {
 public:
  /// `busy` is how many stages of one machine work while it does; by default as many as could.
  StageModel(const Problem& problem, const Capacity& capacity, const LayerRange& layers,
             Period period = {}, std::optional<double> busy = {});

  void extend_to(int last);
  /// The time is right afterwards only where `is_additive`.
  void extend_back_to(int first);

  double compute_s() const { return copy_in_s() + layers_s() + copy_out_s(); }
  double copy_in_s() const { return capacity_.layer(first_).copy_in_s + receiving_s(); }
  /// That of the range if it was measured, else `summed_s`.
  double layers_s() const;
  double copy_out_s() const { return capacity_.layer(last_).copy_out_s + sending_s(); }
  double summed_s() const { return time_.seconds(); }
  bool is_measured() const { return capacity_.ranges.contains({first_, last_}); }
  /// The part of the copies that the queues to its neighbours take.
  double hand_over_s() const { return receiving_s() + sending_s(); }
  /// Whether `summed_s` of any range is the sum of that of its parts.
  static bool is_additive(const Capacity& capacity);

  /// This host's end of each transfer, which takes as long as its slower end. 0 if there is none.
  double receive_s() const { return first_ > 1 ? link_s(first_ - 1) : 0; }
  double send_s() const { return last_ < problem_.layers() ? link_s(last_) : 0; }

  /// Its end of the transfer from the last stage to the first, where those differ.
  double return_s() const { return problem_.return_bytes ? transfer_s(*problem_.return_bytes) : 0; }

  double bytes() const { return least_bytes() + out_buffer_bytes(); }
  /// No longer stage takes less.
  double least_bytes() const;
  /// The part of `bytes` that its queues take.
  double buffer_bytes() const { return in_buffer_bytes() + out_buffer_bytes(); }
  /// And the part that its layers' caches take.
  double cache_bytes() const { return cache_bytes_; }
  std::uint64_t weights_bytes() const { return weights_.bytes(); }
  /// In our own pipeline, whose queues are on the host: the device has only the input in use.
  double device_bytes() const { return bytes() - buffer_bytes() + slot_bytes(first_ - 1); }

  // In training, where `compute_s` is of both passes and these take the place of `bytes`:
  /// Returns the durations of its actions, apart from the transfers over its link.
  StageWork work(bool recomputes) const;
  /// Returns its memory with so many microbatches between their two passes.
  double training_bytes(int held, bool recomputes) const;
  /// Returns what it adds to the memory of another stage of its host, while that one works.
  double waiting_bytes(int held, bool recomputes, const StageModel& working) const;
  double saved_bytes(bool recomputes) const {
    return training_.saved_bytes(recomputes, output_bytes());
  }
  const TrainingSum& training() const { return training_; }
  /// The part of `training_bytes` that its queues take.
  double training_buffer_bytes() const;
  /// Returns the size of the gradients that it must add up with other stages.
  double tied_bytes() const;

 private:
  void add(const LayerCost& layer);
  /// For a layer that is not the first, and so holds an input outside the buffers.
  void add_input_of(const LayerCost& layer);
  double transfer_s(double bytes) const { return capacity_.transfer_s(bytes); }
  double output_bytes() const { return last_ < problem_.layers() ? problem_.cut_bytes[last_] : 0; }
  double link_s(int cut) const { return transfer_s(problem_.cut_bytes[cut]); }
  double receiving_s() const { return cost_at(capacity_.receiving_s, first_ - 1); }
  double sending_s() const { return cost_at(capacity_.sending_s, last_); }
  double cost_at(const Line& by_bytes, int cut) const;
  double slot_bytes(int cut) const;
  double trained_bytes() const;
  double in_buffer_bytes() const;
  double out_buffer_bytes() const;

  const Problem& problem_;
  const Capacity& capacity_;
  int first_;
  int last_;
  Period period_;
  double busy_;
  StageTime time_;
  double plain_s_ = 0;   // the layers' times added up, without their factors ...
  double shared_s_ = 0;  // ... with those for sharing a machine ...
  double scaled_s_ = 0;  // ... and with all
  DistinctWeights weights_;
  double cache_bytes_ = 0;
  double largest_pass_bytes_ = 0;
  double largest_overhead_bytes_ = 0;
  double largest_gap_bytes_ = 0;
  TrainingSum training_;
};

StageModel model_of(const Problem& problem, const Stage& stage);
/// On one machine, each is slowed by the others for as long as those work.
std::vector<StageModel> models_of(const Problem& problem, const Stages& stages, Period period = {});

struct TrainingStage {
  StageWork work;
  bool recomputes = false;
  int held = 0;  // microbatches
  double optimizer_start_s = 0;
  // Parts of its memory:
  double weights_bytes = 0;
  double gradient_bytes = 0;
  double optimizer_bytes = 0;
  double master_bytes = 0;
  double saved_bytes = 0;  // of all the microbatches that it holds
};

struct StageCost {
  double compute_s = 0;
  double hand_over_s = 0;   // of that
  double transfer_s = 0;    // to the next stage, while this one computes again
  double memory_bytes = 0;  // It is that of all the stages on its host.
  double headroom_bytes = 0;
  double cache_bytes = 0;
  std::optional<TrainingStage> training;

  double time_s() const { return std::max(compute_s, transfer_s); }
};

struct PipelineCost {
  std::vector<StageCost> stages;
  std::size_t slowest = 0;
  double latency_s = 0;
  std::vector<double> busy_s;  // How long one batch keeps each of the simulator's resources busy.
  bool fits = true;
  std::optional<double> step_s;  // in training

  double bottleneck_s() const { return stages.at(slowest).time_s(); }
  /// Its time as a share of the slowest stage's.
  double load_of(const StageCost& stage) const {
    return bottleneck_s() > 0 ? stage.time_s() / bottleneck_s() : 0;
  }
};

PipelineCost cost_of(const Problem& problem, const Stages& stages, Period period = {});

/// Of a problem that has a step. They count from 0.
std::set<int> recomputing_stages(const Problem& problem, const Stages& stages);

/// Fills in the transfers of `work`, and simulates the problem's step with it.
Simulation simulate_step(const Problem& problem, const Stages& stages, std::vector<StageWork>& work,
                         StepSimulator& simulator);

}  // namespace shardprof
