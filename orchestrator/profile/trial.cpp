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

/// At sizes up to that of the largest cut.
std::vector<HandOver> time_hand_overs(const Results& results, Spawner& spawner) {
  // Beyond the caches the time is in proportion to the size.
  constexpr std::uint64_t most_bytes = 64 << 20;
  constexpr std::uint64_t least_bytes = 1 << 10;
  constexpr std::uint64_t step = 16;
  const std::uint64_t largest_bytes =
      whole_bytes(std::ranges::max(bytes_at_cuts(results)) *
                  (results.generation ? results.generation->prompt : 1));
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

class Trial {
 public:
  Trial(const ProfileSetup& setup, const Results& results, ProfileHost& host, Console& console)
      : setup_(setup),
        results_(results),
        host_(host),
        console_(console),
        executor_(host.executor_for(setup.model, log_)),
        workloads_(trial_workloads(results)),
        threads_(host.platform().runtime.threads),
        most_at_once_(std::min(default_threads(allowed_cpus()) / threads_, results.layers)) {
    for (const auto& [range, row] : results.layer_rows) times_.push_back(row.time_s);
  }

  /// Tries two stages, as many as there are cores for, and a number between.
  std::vector<TrialSamples> run() {
    constexpr int copies = 3;  // They are the stages, the layers and the layers' twins.
    std::vector<TrialSamples> all;
    const auto between = static_cast<int>(std::lround(std::sqrt(2 * most_at_once_)));
    for (const int stages : std::set{2, between, most_at_once_}) {
      if (stages < 2 || stages > results_.layers) continue;
      const bool has_layers = stages == 2 && has_room(results_.layers + stages, copies);
      if (has_layers || (stages <= most_at_once_ && has_room(stages, 1)))
        std::ranges::move(compare(stages, has_layers), std::back_inserter(all));
    }
    return all;
  }

 private:
  /// For so many workers, which hold so many copies of the weights between them.
  bool has_room(int workers, int copies) const {
    double pass_bytes = 0;
    double cache_bytes = 0;
    for (const auto& [range, row] : results_.layer_rows) {
      const std::uint64_t bytes = row.memory.peak_bytes.value_or(0) +
                                  row.overhead_bytes.value_or(0) + 2 * row.bytes_in.value_or(0);
      pass_bytes = std::max(pass_bytes, static_cast<double>(bytes));
      if (row.training) {
        cache_bytes +=
            static_cast<double>(row.training->state_bytes() + row.insight.saved_bytes.value_or(0));
      }
      if (results_.generation)
        cache_bytes += Curves::of(row, results_).cache_bytes(2, results_.generation->context);
    }
    const auto weights = static_cast<double>(sum_layers(results_, setup_.layers).memory_bytes);
    const Budget& budget = host_.platform().budget;
    return std::cmp_less_equal(workers, budget.most_workers) &&
           copies * (weights + cache_bytes) + workers * pass_bytes <=
               static_cast<double>(budget.memory.host_bytes);
  }

  /// Returns the samples of each workload.
  std::vector<TrialSamples> compare(int stages, bool has_layers) {
    if (console_.style().terminal) console_.set_status(fmt::format("trying {} stages", stages));
    const Workers layers = has_layers ? start(equal_parts(times_, results_.layers)) : Workers();
    const Workers parts = start(equal_parts(times_, stages));
    const bool has_cores = stages <= most_at_once_;
    const std::vector<Cpus> cores = cores_of(allowed_cpus());
    for (int stage = 0; has_cores && stage < stages; ++stage) {
      Cpus own;
      for (int i = 0; i < threads_; ++i) own.insert(*cores.at(stage * threads_ + i).begin());
      parts[stage]->pin_to(own);
    }
    std::vector<TrialSamples> all;
    for (const Workload& workload : workloads_) {
      const Factor label = labelled({}, stages, workload);
      all.push_back({stages, label.phase, label.batch});
    }
    const auto add_round = [&](std::size_t workload) {
      const int resumed = times_resumed();
      double layers_s = 0;
      for (const auto& layer : layers)
        layers_s +=
            layer->pass({.timed = true, .lead_in = true, .workload = workload}).time.total_s;
      // In generation, a stage that works while the others do not has slept until the token came.
      std::vector<double> in_turn_s;
      for (const auto& part : parts)
        in_turn_s.push_back(
            loop({&part, 1}, {.workload = workload, .lead_in = !results_.generation})[0]);
      const std::vector<double> at_once_s = has_cores ? loop(parts, {workload}) : in_turn_s;
      if (times_resumed() != resumed) return;
      if (has_layers) all[workload].layers_s.push_back(layers_s);
      all[workload].in_turn_s.push_back(in_turn_s);
      if (has_cores) all[workload].at_once_s.push_back(at_once_s);
    };
    const double most_s = (stages == 2 ? 12.0 : 4.0) * static_cast<double>(all.size());
    take_rounds(all, add_round, most_s, [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
          .count();
    });
    return all;
  }

  /// Returns workers that are warmed up. The ranges follow each other from the first layer on.
  Workers start(const std::vector<LayerRange>& ranges) {
    constexpr int compiling_passes = 2;
    Workers workers;
    SharedBundle inputs;
    executor_.preload(ranges);
    for (const LayerRange& range : ranges) {
      if (setup_.inputs.contains(range.first)) inputs = setup_.inputs.at(range.first);
      LoopWorker& worker =
          *workers.emplace_back(executor_.start_looping(range, workloads_, *inputs));
      inputs = worker.pass({.publish = range.last < results_.layers}).published;
      for (int pass = 0; pass < compiling_passes; ++pass) worker.pass({.lead_in = true});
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
  ProfileHost& host_;
  Console& console_;
  SweepLog log_{false};
  ProcessExecutor executor_;
  std::vector<Workload> workloads_;
  int threads_;
  int most_at_once_;
  std::vector<double> times_;
};

/// Returns the factors of a layer, or else those of a range, which is a stage already.
std::vector<Factor> factors_of(const Results& results, const std::vector<TrialSamples>& trial,
                               bool is_layer) {
  std::vector<Factor> factors;
  for (const Workload& workload : trial_workloads(results)) {
    Factor alone = labelled({summarise(pass_variation_of(results, workload)).p50}, 1, workload);
    for (const TrialSamples& samples : trial) {
      if (!is_layer || samples.phase != alone.phase || samples.batch != alone.batch) continue;
      if (!samples.at_once_s.empty())
        factors.push_back(labelled(sharing_factor(samples), samples.stages, workload));
      const auto [factor, error] = stage_factor(samples);
      alone.factor *= factor;
      alone.error = std::max(alone.error, error / factor);
    }
    factors.push_back(alone);
  }
  return factors;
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

bool lacks_trial(const Results& results) {
  const auto lacks_row = [](const Row* row) { return row == nullptr || !row->is_finished(); };
  const auto lacks_factors = [](const Row* row) { return row->factors.empty(); };
  if (results.under_llama_cpp() || !layers_where(results, lacks_row).empty()) return false;
  return results.runtime.hand_over.empty() ||
         (can_have_factors(results) && !layers_where(results, lacks_factors).empty());
}

void run_trial(const ProfileSetup& setup, ProfileHost& host, ResultsStore& store,
               Console& console) {
  const Results results = *store.saved();
  RowUpdates updates;
  try {
    store.put_hand_over(time_hand_overs(results, host.spawner()));
    if (can_have_factors(results)) {
      console.note("trying the layers in stages; --no-trial leaves this out");
      const std::vector<TrialSamples> trial = Trial(setup, results, host, console).run();
      store.put_trial(trial);
      for (const bool is_layer : {true, false}) {
        const std::vector<Factor> factors = factors_of(results, trial, is_layer);
        for (auto [range, row] : is_layer ? results.layer_rows : results.range_rows) {
          if (row.refined || !row.is_finished()) continue;
          row.factors = factors;
          updates.rows.push_back({range, is_layer, std::move(row)});
        }
      }
    }
  } catch (const WorkerFailure& failure) {
    console.warning(std::string("the trial failed, so plans will only add up the rows: ") +
                    failure.what());
  }
  store.save(std::move(updates));
}

}  // namespace shardprof
