#include "orchestrator/profile/trial.hpp"

#include <fmt/format.h>
#include <numeric>
#include <ranges>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/profile/factors.hpp"
#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Workers = std::vector<std::unique_ptr<LoopWorker>>;

/// Decoding takes other tokens each time, which must be enough to reach different experts.
constexpr int least_trial_prompt = 16;

/// The factors are of a CPU's caches and memory, and take every layer's weights.
bool can_have_factors(const Results& results) {
  return !results.is_accelerated() && std::ranges::none_of(results.layer_rows, [](const auto& one) {
    return one.second.same_as || one.second.insight.leaks();
  });
}

/// The main one first. Decoding changes most between batches of 1 and 4, and a short prompt is
/// already as bound by arithmetic as a long one.
std::vector<Workload> trial_workloads(const Results& results) {
  constexpr int larger_batch = 4;
  constexpr int enough_tokens = 64;
  const std::vector<Workload> all = results.workloads();
  std::vector<Workload> chosen{all.front()};
  if (!results.generation) return chosen;
  chosen.push_back(*std::ranges::find(all, larger_batch, &Workload::batch));
  // One that the rows have too, so that the two can be compared.
  chosen.push_back(std::ranges::min(all, {}, [](const Workload& one) {
    return std::pair(one.kind != Workload::Kind::prefill, std::abs(one.tokens - enough_tokens));
  }));
  return chosen;
}

/// The workload whose factor that of the trial gives: a short prompt stands for the whole one.
Workload planned_for(const Workload& tried, const Results& results) {
  return tried.kind == Workload::Kind::prefill ? Workload::prefill(results.generation->prompt)
                                               : tried;
}

double pass_s_of(const Results& results, const Workload& workload) {
  return results.generation ? ModelCurves(results).time_s(workload)
                            : sum_layers(results, {1, results.layers}).time_s;
}

/// A cold start and weights that stay in the cache are worth a fraction of a millisecond to a
/// layer. Where layers are long, a trial could not tell that from its own noise.
bool may_differ_in_stages(const Results& results, const Workload& workload) {
  constexpr double long_layer_s = 0.02;
  return pass_s_of(results, planned_for(workload, results)) < long_layer_s * results.layers;
}

/// At sizes up to that of the largest cut.
std::vector<HandOver> time_hand_overs(const Results& results, Spawner& spawner) {
  // Beyond the caches the time is in proportion to the size.
  constexpr std::uint64_t most_bytes = 64 << 20;
  constexpr std::uint64_t least_bytes = 1 << 10;
  constexpr std::uint64_t step = 16;
  std::vector<double> at_cuts = bytes_at_cuts(results);
  if (results.generation) at_cuts.pop_back();  // The last stage passes on only a token's id.
  const std::uint64_t largest_bytes = whole_bytes(
      std::ranges::max(at_cuts) * (results.generation ? results.generation->prompt : 1));
  const std::uint64_t half_bytes = sum_layers(results, {1, results.layers}).memory_bytes / 2;
  msg::TimeHandOvers request{{least_bytes}, std::min(half_bytes, most_bytes / 4)};
  while (request.bytes.back() < std::min(largest_bytes, most_bytes))
    request.bytes.push_back(std::min(step * request.bytes.back(), largest_bytes));
  return spawner.start()->ask(request).by_size;
}

Factor labelled(const Estimate& found, int stages, const Workload& workload) {
  Factor one{.stages = stages, .factor = found.value, .error = found.error};
  if (workload.generates())
    std::tie(one.phase, one.batch) = std::pair(phase_of(workload), workload.batch);
  return one;
}

/// For so many workers, which hold so many copies of the weights between them.
bool has_room(const Results& results, const Budget& budget, int workers, int copies) {
  double pass_bytes = 0;
  double cache_bytes = 0;
  for (const auto& [range, row] : results.layer_rows) {
    const std::uint64_t bytes = row.memory.peak_bytes.value_or(0) + row.overhead_bytes.value_or(0) +
                                2 * row.bytes_in.value_or(0);
    pass_bytes = std::max(pass_bytes, static_cast<double>(bytes));
    if (row.training) {
      cache_bytes +=
          static_cast<double>(row.training->state_bytes() + row.insight.saved_bytes.value_or(0));
    }
    if (results.generation)
      cache_bytes += Curves::of(row, results).cache_bytes(2, results.generation->context);
  }
  const auto weights = static_cast<double>(sum_layers(results, {1, results.layers}).memory_bytes);
  return std::cmp_less_equal(workers, budget.most_workers) &&
         copies * (weights + cache_bytes) + workers * pass_bytes <=
             static_cast<double>(budget.memory.host_bytes);
}

/// The weights are then held by the stages, the layers and the layers' twins.
bool has_room_with_layers(const Results& results, const Budget& budget, int stages) {
  return has_room(results, budget, results.layers + stages, 3);
}

class Trial {
 public:
  Trial(const ProfileSetup& setup, const Results& results, std::vector<RangeWorker*> layers,
        ProfileHost& host, Console& console)
      : setup_(setup),
        results_(results),
        measured_(std::move(layers)),
        host_(host),
        console_(console),
        executor_(host.executor_for(setup.model, log_)),
        workloads_(trial_workloads(results)),
        inputs_(setup.inputs),
        threads_(host.platform().runtime.threads),
        most_at_once_(std::min(default_threads(allowed_cpus()) / threads_, results.layers)) {
    for (const auto& [range, row] : results.layer_rows) times_.push_back(row.time_s);
    if (most_at_once_ < 2) {
      std::erase_if(workloads_,
                    [&](const Workload& one) { return !may_differ_in_stages(results, one); });
    }
    if (!results.generation) return;
    // Each worker first runs the prompt that it is given, and the cache repeats that.
    std::int64_t tokens = std::max(results.generation->least_prompt,
                                   std::min(results.generation->prompt, least_trial_prompt));
    for (const Workload& one : workloads_) tokens = std::max(tokens, one.tokens);
    inputs_[1] = make_prompt(setup.model.manifest, static_cast<int>(tokens), host.spawner());
  }

  /// Tries two stages, as many as there are cores for, and a number between.
  std::vector<TrialSamples> run() {
    const Budget& budget = host_.platform().budget;
    std::vector<TrialSamples> all;
    const auto between = static_cast<int>(std::lround(std::sqrt(2 * most_at_once_)));
    const bool may_differ = std::ranges::any_of(
        workloads_, [&](const Workload& one) { return may_differ_in_stages(results_, one); });
    for (const int stages : std::set{2, between, most_at_once_}) {
      if (stages < 2 || stages > results_.layers) continue;
      const bool has_layers =
          stages == 2 && may_differ && has_room_with_layers(results_, budget, stages);
      if (!has_layers && (stages > most_at_once_ || !has_room(results_, budget, stages, 1)))
        continue;
      if (all.empty()) console_.note("trying the layers in stages; --no-trial leaves this out");
      std::ranges::move(compare(stages, has_layers), std::back_inserter(all));
    }
    return all;
  }

 private:
  /// Returns the samples of each workload.
  std::vector<TrialSamples> compare(int stages, bool has_layers) {
    if (console_.style().terminal) console_.set_status(fmt::format("trying {} stages", stages));
    const Workers layers =
        has_layers && measured_.empty() ? start(equal_parts(times_, results_.layers)) : Workers();
    const Workers parts = start(equal_parts(times_, stages));
    const bool has_cores = stages <= most_at_once_;
    const std::vector<Cpus> cores = cores_of(allowed_cpus());
    for (int stage = 0; has_cores && stage < stages; ++stage) {
      Cpus own;
      for (int i = 0; i < threads_; ++i) own.insert(*cores.at(stage * threads_ + i).begin());
      parts[stage]->pin_to(own);
    }
    std::vector<TrialSamples> all;
    std::vector<bool> compares;
    for (const Workload& workload : workloads_) {
      compares.push_back(has_layers && may_differ_in_stages(results_, workload));
      if (compares.back()) pass_through(layers, all.size());  // Not all have run it before.
      const Factor label = labelled({}, stages, workload);
      all.push_back({stages, label.phase, label.batch});
    }
    const auto add_round = [&](std::size_t workload) {
      const int resumed = times_resumed();
      const double layers_s = compares[workload] ? pass_through(layers, workload) : 0;
      // In generation, a stage that works while the others do not has slept until the token came.
      std::vector<double> in_turn_s;
      for (const auto& part : parts)
        in_turn_s.push_back(
            loop({&part, 1}, {.workload = workload, .lead_in = !results_.generation})[0]);
      const std::vector<double> at_once_s = has_cores ? loop(parts, {workload}) : in_turn_s;
      if (times_resumed() != resumed) return;
      if (compares[workload]) all[workload].layers_s.push_back(layers_s);
      all[workload].in_turn_s.push_back(in_turn_s);
      if (has_cores) all[workload].at_once_s.push_back(at_once_s);
    };
    // How much stages slow each other changes over seconds, unlike what a stage saves its layers.
    const double most_s = !has_cores ? 3 : stages == 2 ? 12 : 4;
    take_rounds(all, add_round, most_s, [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
          .count();
    });
    return all;
  }

  /// Returns the sum of one pass of each layer, in the sweep's workers or else in those.
  double pass_through(const Workers& started, std::size_t workload) const {
    const std::vector<Workload> all = results_.measured_workloads();
    const std::size_t in_sweep = std::ranges::find(all, workloads_[workload]) - all.begin();
    double seconds = 0;
    for (RangeWorker* layer : measured_)
      seconds += layer->pass({.timed = true, .lead_in = true, .workload = in_sweep}).time.total_s;
    for (const auto& layer : started)
      seconds += layer->pass({.timed = true, .lead_in = true, .workload = workload}).time.total_s;
    return seconds;
  }

  /// Returns workers that are warmed up. The ranges follow each other from the first layer on.
  Workers start(const std::vector<LayerRange>& ranges) {
    Workers workers;
    SharedBundle inputs;
    executor_.preload(ranges);
    for (const LayerRange& range : ranges) {
      if (inputs_.contains(range.first)) inputs = inputs_.at(range.first);
      LoopWorker& worker =
          *workers.emplace_back(executor_.start_looping(range, workloads_, *inputs));
      inputs = worker.pass({.publish = range.last < results_.layers}).published;
      worker.pass({.lead_in = true});  // LibTorch optimises a module in its second pass.
      for (std::size_t other = 1; other < workloads_.size(); ++other)
        worker.pass({.workload = other});
    }
    return workers;
  }

  /// Runs them all at once, and returns each one's mean pass.
  std::vector<double> loop(std::span<const std::unique_ptr<LoopWorker>> workers,
                           msg::Loop request) {
    const StageClocks clocks(workers.size());
    std::vector<int> running;
    for (const auto& worker : workers) {
      std::tie(request.stage, request.stages) = std::pair(running.size(), workers.size());
      worker->begin_loop(request, clocks);
      running.push_back(worker->fd());
    }
    // In the order in which they end, since the others would wait for ever for one that has failed.
    std::vector<double> times_s(workers.size());
    const WaitPolicy policy{
        std::chrono::duration<double>(host_.request().timeout_s * results_.layers)};
    for (std::size_t left = workers.size(); left > 0; --left) {
      const std::optional<std::size_t> index = wait_for_any(running, policy);
      if (!index) throw WorkerFailure("a worker timed out; if it is only slow, raise --timeout");
      running[*index] = -1;
      times_s[*index] = workers[*index]->end_loop();
    }
    return times_s;
  }

  const ProfileSetup& setup_;
  const Results& results_;
  std::vector<RangeWorker*> measured_;
  ProfileHost& host_;
  Console& console_;
  SweepLog log_{false};
  ProcessExecutor executor_;
  std::vector<Workload> workloads_;
  std::map<int, SharedBundle> inputs_;
  int threads_;
  int most_at_once_;
  std::vector<double> times_;
};

/// Returns the factors of a layer, or else those of a range, which is a stage already.
std::vector<Factor> factors_of(const Results& results, const std::vector<TrialSamples>& trial,
                               bool is_layer) {
  std::vector<Factor> factors;
  for (const Workload& workload : trial_workloads(results)) {
    Factor alone = labelled(
        {summarise(pass_variation_of(results, planned_for(workload, results))).p50}, 1, workload);
    for (const TrialSamples& samples : trial) {
      if (!is_layer || samples.phase != alone.phase || samples.batch != alone.batch) continue;
      if (!samples.at_once_s.empty())
        factors.push_back(labelled(sharing_factor(samples), samples.stages, workload));
      const auto [factor, error] = stage_factor(samples);
      // What a stage saves is the same for each pass, and so a smaller share of a longer prompt.
      const double share = std::min(
          pass_s_of(results, workload) / pass_s_of(results, planned_for(workload, results)), 1.0);
      alone.factor *= 1 + share * (factor - 1);
      alone.error = std::max(alone.error, share * error / factor);
    }
    factors.push_back(alone);
  }
  return factors;
}

void warn_of_failed_trial(const WorkerFailure& failure, Console& console) {
  console.warning(std::string("the trial failed, so plans will only add up the rows: ") +
                  failure.what());
}

}  // namespace

void ReferenceTimer::time_if_due() {
  if (std::chrono::steady_clock::now() < due_) return;
  try {
    if (!worker_) worker_ = spawner_.start();
    const int resumed = times_resumed();
    const double seconds = worker_->ask(msg::TimeReference{}).seconds;
    worker_->pause();
    if (times_resumed() == resumed) times_s_.push_back(seconds);
  } catch (const WorkerFailure&) {
    worker_.reset();  // The kernel may have ended it for another worker's memory.
  }
  due_ = std::chrono::steady_clock::now() + std::chrono::seconds(1);
}

std::optional<double> ReferenceTimer::finish() {
  worker_.reset();
  return times_s_.empty() ? std::nullopt : std::optional(summarise(times_s_).p50);
}

std::vector<LayerRange> equal_parts(const std::vector<double>& times, int count) {
  const int layers = static_cast<int>(times.size());
  double left_s = std::reduce(times.begin(), times.end());
  std::vector<LayerRange> parts;
  for (int last = 0; count > 0; --count) {
    const int first = last + 1;
    double own_s = times[last++];
    while (last + count <= layers && (count == 1 || own_s + times[last] / 2 < left_s / count))
      own_s += times[last++];
    parts.push_back({first, last});
    left_s -= own_s;
  }
  return parts;
}

bool has_room_beside_sweep(const Results& results, const Budget& budget) {
  return has_room_with_layers(results, budget, std::max(default_threads(allowed_cpus()), 2));
}

bool lacks_trial(const Results& results) {
  const auto lacks_row = [](const Row* row) { return row == nullptr || !row->is_finished(); };
  const auto lacks_factors = [](const Row* row) { return row->factors.empty(); };
  if (results.under_llama_cpp() || !layers_where(results, lacks_row).empty()) return false;
  return results.runtime.hand_over.empty() ||
         (can_have_factors(results) && !layers_where(results, lacks_factors).empty());
}

std::optional<std::vector<TrialSamples>> sample_trial(const ProfileSetup& setup,
                                                      const Results& results,
                                                      const std::vector<RangeWorker*>& layers,
                                                      ProfileHost& host, Console& console) {
  if (!can_have_factors(results)) return std::nullopt;
  try {
    return Trial(setup, results, layers, host, console).run();
  } catch (const WorkerFailure& failure) {
    warn_of_failed_trial(failure, console);
    return std::nullopt;
  }
}

void add_trial(const TakeTrial& samples, ProfileHost& host, ResultsStore& store, Console& console) {
  const Results results = *store.saved();
  try {
    store.put_hand_over(time_hand_overs(results, host.spawner()));
  } catch (const WorkerFailure& failure) {
    return warn_of_failed_trial(failure, console);
  }
  const auto trial = can_have_factors(results) ? samples() : std::nullopt;
  if (!trial) return store.save();
  store.put_trial(*trial);
  RowUpdates updates;
  for (const bool is_layer : {true, false}) {
    const std::vector<Factor> factors = factors_of(results, *trial, is_layer);
    for (auto [range, row] : is_layer ? results.layer_rows : results.range_rows) {
      if (row.refined || !row.is_finished()) continue;
      row.factors = factors;
      updates.rows.push_back({range, is_layer, std::move(row)});
    }
  }
  store.save(std::move(updates));
}

}  // namespace shardprof
