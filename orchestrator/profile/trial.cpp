#include "orchestrator/profile/trial.hpp"

#include <fmt/format.h>
#include <ranges>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Workers = std::vector<std::unique_ptr<LoopWorker>>;

/// A core that has been idle takes about this long to regain the speed that a busy one has.
constexpr double waking_s = 0.1;

/// Whether so many rounds, which began at `start`, are enough.
bool is_enough(std::size_t rounds, std::chrono::steady_clock::time_point start, double most_s,
               const std::function<bool()>& is_settled) {
  constexpr std::size_t least_rounds = 5;
  constexpr std::size_t least_to_agree = 10;
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  return rounds >= least_rounds &&
         (taken.count() >= most_s ||
          (taken.count() >= most_s / 4 && rounds >= least_to_agree && is_settled()));
}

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

LayerTimes rows_at(const Results& results, const Workload& workload) {
  const bool is_main = workload == results.workloads().front();
  LayerTimes times;
  for (const auto& [range, row] : results.layer_rows)
    times.push_back(is_main ? row.time_s : Curves::of(row, results).at(workload).time_s);
  return times;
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
        factors_(results.layers),
        times_(rows_at(results, workloads_.front())) {
    for (const Workload& workload : workloads_)
      alone_.emplace_back(rows_at(results, workload), pass_variation_of(results, workload));
  }

  /// By layer.
  std::vector<std::vector<Factor>> run() {
    try_in_one_stage();
    const int threads = host_.platform().runtime.threads;
    const int most = std::min(default_threads(allowed_cpus()) / threads, results_.layers);
    for (const int stages : std::set{2, static_cast<int>(std::lround(std::sqrt(2 * most))), most}) {
      if (stages >= 2 && stages <= most && has_room(stages, 1)) try_at_once(stages, threads);
    }
    for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
      std::vector<Factor> found = alone_[workload].factors();
      if (workload > 0) {
        for (Factor& one : found) one.samples_s.clear();  // A row keeps one set of samples.
      }
      keep(found, 1, workload);
      range_factors_.push_back(labelled({.factor = alone_[workload].change()}, 1, workload));
    }
    return factors_;
  }

  /// After `run`. The part of the layers' factors that holds for ranges of the same rounds too.
  const std::vector<Factor>& range_factors() const { return range_factors_; }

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

  void try_in_one_stage() {
    // A cold start takes some 0.2 ms, and a longer layer gains as little from the caches.
    constexpr double long_layer_s = 0.01;
    constexpr int copies = 3;  // the whole model, the layers, and their twins
    constexpr double most_s = 4;
    const int layers = results_.layers;
    if (layers == 1 || sum_of(times_) / layers > long_layer_s || !has_room(layers + 1, copies))
      return;
    show("the whole model");
    const Workers singles = start(equal_parts(times_, layers));
    const Workers whole = start({setup_.layers});
    const auto one_by_one = [&](std::size_t workload) {
      LayerTimes times;
      for (const auto& worker : singles)
        times.push_back(worker->pass({true, false, true, workload}).time.total_s);
      return times;
    };
    // Prefill, which is the last, gains less from the caches the longer its prompt is.
    const std::size_t tried = workloads_.size() - (results_.generation ? 1 : 0);
    const std::vector<Rounds> rounds = take_turns(
        one_by_one, [&](std::size_t workload) { return loop(whole, {workload}); }, tried,
        most_s * static_cast<double>(tried));
    for (std::size_t workload = 0; workload < tried; ++workload) {
      // Rows that are largely cold starts have variation that a stage does not.
      if (is_second_far_faster(rounds[workload])) {
        alone_[workload].replace_rows(
            run_on(whole, {.workload = workload, .timed_s = waking_s}, most_s));
      } else {
        alone_[workload].correct_rows(rounds[workload]);
      }
    }
  }

  void try_at_once(int stages, int threads) {
    show(fmt::format("{} stages at once", stages));
    const std::vector<LayerRange> ranges = equal_parts(times_, stages);
    const Workers parts = start(ranges);
    const std::vector<Cpus> cores = cores_of(allowed_cpus());
    for (int stage = 0; stage < stages; ++stage) {
      Cpus own;
      for (int i = 0; i < threads; ++i) own.insert(*cores.at(stage * threads + i).begin());
      parts[stage]->pin_to(own);
    }
    // Waking cancels in the ratio of two turns, but not in their speed or in its variation. In
    // generation the stages do sleep, whenever the tokens are elsewhere.
    const double pass_s = sum_of(times_) / stages;
    const bool runs_on = stages == 2 && !results_.generation && pass_s < waking_s;
    constexpr double longest_s = 12;
    const double most_s = stages == 2 && !runs_on ? longest_s : 4;
    const std::vector<Rounds> by_workload =
        take_turns([&](std::size_t workload) { return loop_in_turn(parts, workload); },
                   [&](std::size_t workload) { return loop(parts, {workload}); }, workloads_.size(),
                   most_s * static_cast<double>(workloads_.size()));
    for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
      const Rounds& rounds = by_workload[workload];
      const double timed_s =
          runs_on ? std::max(waking_s, 2 * queue_slots * pass_s) : msg::Loop::least_s;
      const std::vector<LayerTimes> at_once =
          runs_on ? run_on(parts, {.timed_s = timed_s}, longest_s) : side_of<1>(rounds);
      const double passes = timed_s * stages / sum_of(at_once[0]);
      const double waiting =
          waiting_factor(at_once, ranges, slack_of(workloads_[workload], passes));
      std::vector<Factor> found =
          runs_on ? alone_[workload].add_parts(rounds, at_once) : factors_between(rounds);
      for (Factor& one : found) one.factor *= waiting;
      keep(found, stages, workload);
      // Smaller parts may fit in a cache that a larger stage does not.
      if (!runs_on && stages == 2) alone_[workload].add_parts(rounds);
    }
  }

  /// All at once and without a break, in such rounds, until their speed is known.
  std::vector<LayerTimes> run_on(const Workers& parts, const msg::Loop& round, double most_s) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<LayerTimes> rounds;
    while (!is_enough(rounds.size(), start, most_s, [&] { return is_known(rounds); })) {
      const int resumed = times_resumed();
      rounds.push_back(loop(parts, round));
      if (times_resumed() != resumed) rounds.pop_back();
    }
    return rounds;
  }

  /// Warmed up. The ranges follow each other from the first layer on.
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

  LayerTimes loop_in_turn(const Workers& parts, std::size_t workload) {
    // A stage that works while the others do not has slept until the token came.
    const msg::Loop request{.workload = workload, .lead_in = !results_.generation};
    LayerTimes times;
    for (const auto& part : parts)
      std::ranges::copy(loop({&part, 1}, request), std::back_inserter(times));
    return times;
  }

  /// All at once.
  LayerTimes loop(std::span<const std::unique_ptr<LoopWorker>> workers, msg::Loop request) {
    const StageClocks clocks(workers.size());
    std::vector<int> running;
    for (const auto& worker : workers) {
      std::tie(request.stage, request.stages) = std::pair(running.size(), workers.size());
      worker->begin_loop(request, clocks);
      running.push_back(worker->fd());
    }
    // In the order in which they end, since the others would wait for ever for one that has failed.
    std::vector<LayerTimes> laps(workers.size());
    const WaitPolicy policy{
        std::chrono::duration<double>(host_.request().timeout_s * results_.layers)};
    for (std::size_t left = workers.size(); left > 0; --left) {
      const std::optional<std::size_t> index = wait_for_any(running, policy);
      if (!index) throw WorkerFailure("a worker timed out; if it is only slow, raise --timeout");
      running[*index] = -1;
      laps[*index] = workers[*index]->end_loop();
    }
    LayerTimes times;
    for (const LayerTimes& own : laps) std::ranges::copy(own, std::back_inserter(times));
    return times;
  }

  /// For each of so many workloads. They take turns too, so that a stretch of other work cannot
  /// fall on all the rounds of one.
  template <typename First, typename Second>
  static std::vector<Rounds> take_turns(const First& first, const Second& second,
                                        std::size_t workloads, double most_s) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<Rounds> all(workloads);
    const auto is_done = [&](const Rounds& rounds) {
      return is_enough(rounds.size(), start, most_s, [&] { return is_known(rounds); });
    };
    while (!std::ranges::all_of(all, is_done)) {
      for (std::size_t workload = 0; workload < workloads; ++workload) {
        const int resumed = times_resumed();
        LayerTimes before = first(workload);
        all[workload].emplace_back(std::move(before), second(workload));
        if (times_resumed() != resumed) all[workload].pop_back();
      }
    }
    return all;
  }

  Factor labelled(Factor one, int stages, std::size_t index) const {
    const Workload& workload = workloads_[index];
    one.stages = stages;
    if (workload.generates())
      std::tie(one.phase, one.batch) = std::pair(phase_of(workload), workload.batch);
    return one;
  }

  void keep(const std::vector<Factor>& found, int stages, std::size_t index) {
    for (std::size_t layer = 0; layer < found.size(); ++layer)
      factors_.at(layer).push_back(labelled(found[layer], stages, index));
  }

  void show(const std::string& what) {
    if (console_.style().terminal) console_.set_status("trying " + what);
  }

  const ProfileSetup& setup_;
  const Results& results_;
  ProfileHost& host_;
  Console& console_;
  SweepLog log_{false};
  ProcessExecutor executor_;
  std::vector<Workload> workloads_;
  std::vector<OneStageTimes> alone_;  // by workload
  std::vector<std::vector<Factor>> factors_;
  LayerTimes times_;
  std::vector<Factor> range_factors_;
};

}  // namespace

std::vector<LayerRange> equal_parts(const LayerTimes& times, int count) {
  const int layers = static_cast<int>(times.size());
  double left_s = sum_of(times);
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
      Trial trial(setup, results, host, console);
      const std::vector<std::vector<Factor>> factors = trial.run();
      for (auto [range, row] : results.layer_rows) {
        row.factors = factors[range.first - 1];
        updates.rows.push_back({range, true, std::move(row)});
      }
      for (auto [range, row] : results.range_rows) {
        if (row.refined || !row.is_finished()) continue;
        row.factors = trial.range_factors();
        updates.rows.push_back({range, false, std::move(row)});
      }
    }
  } catch (const WorkerFailure& failure) {
    console.warning(std::string("the trial failed, so plans will only add up the rows: ") +
                    failure.what());
  }
  store.save(std::move(updates));
}

}  // namespace shardprof
