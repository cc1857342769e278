#include "orchestrator/profile/trial.hpp"

#include <fmt/format.h>
#include <numeric>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Rounds = std::vector<std::pair<LayerTimes, LayerTimes>>;
using Workers = std::vector<std::unique_ptr<LoopWorker>>;

double sum_of(const LayerTimes& times) { return std::reduce(times.begin(), times.end()); }

Estimate overall_ratio(const Rounds& rounds) {
  std::vector<double> ratios;
  for (const auto& [first, second] : rounds) ratios.push_back(sum_of(second) / sum_of(first));
  return estimate_of(ratios);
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
  chosen.push_back(Workload::prefill(std::min(results.generation->prompt, enough_tokens)));
  return chosen;
}

/// At sizes up to that of the largest cut.
std::vector<HandOver> time_hand_overs(const Results& results, Spawner& spawner) {
  // Beyond the caches the time is in proportion to the size.
  constexpr std::uint64_t most_bytes = 64 << 20;
  constexpr std::uint64_t least_bytes = 1 << 10;
  constexpr std::uint64_t step = 16;
  const std::uint64_t largest_bytes = whole_bytes(
      std::ranges::max(bytes_at_cuts(results)) * (results.generation ? results.generation->prompt : 1));
  const std::uint64_t half_bytes = sum_layers(results, {1, results.layers}).memory_bytes / 2;
  msg::TimeHandOvers request{{least_bytes}, std::min(half_bytes, most_bytes / 4)};
  while (request.bytes.back() < std::min(largest_bytes, most_bytes))
    request.bytes.push_back(std::min(step * request.bytes.back(), largest_bytes));
  return spawner.start()->ask(request).by_size;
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
        factors_(results.layers) {
    for (const auto& [range, row] : results.layer_rows) times_.push_back(row.time_s);
  }

  /// By layer.
  std::vector<std::vector<Factor>> run() {
    try_in_one_stage();
    const int threads = host_.platform().runtime.threads;
    const int most = std::min(default_threads(allowed_cpus()) / threads, results_.layers);
    for (const int stages : std::set{2, static_cast<int>(std::lround(std::sqrt(2 * most))), most}) {
      if (stages >= 2 && stages <= most && has_room(stages, 1)) try_at_once(stages, threads);
    }
    return factors_;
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
    constexpr double long_layer_s = 0.02;
    constexpr int copies = 3;  // the whole model, the layers, and their twins
    const int layers = results_.layers;
    const double hiccups = hiccup_factor(results_);
    if (layers == 1 || sum_of(times_) / layers > long_layer_s || !has_room(layers + 1, copies)) {
      keep(std::vector<Factor>(layers), 1, 0, hiccups);
      return;
    }
    show("the whole model");
    const Workers singles = start(equal_parts(times_, layers));
    const Workers whole = start({setup_.layers});
    for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
      if (workloads_[workload].kind == Workload::Kind::prefill) continue;
      const auto one_by_one = [&] {
        LayerTimes times;
        for (const auto& worker : singles)
          times.push_back(worker->pass({true, false, true, workload}).time.total_s);
        return times;
      };
      keep(compare(one_by_one, [&] { return loop(whole, workload); }), 1, workload, hiccups);
    }
  }

  void try_at_once(int stages, int threads) {
    show(fmt::format("{} stages at once", stages));
    const Workers parts = start(equal_parts(times_, stages));
    const std::vector<Cpus> cores = cores_of(allowed_cpus());
    for (int stage = 0; stage < stages; ++stage) {
      Cpus own;
      for (int i = 0; i < threads; ++i) own.insert(*cores.at(stage * threads + i).begin());
      parts[stage]->pin_to(own);
    }
    for (std::size_t workload = 0; workload < workloads_.size(); ++workload) {
      const auto in_turn = [&] {
        LayerTimes times;
        for (const auto& part : parts)
          std::ranges::copy(loop({&part, 1}, workload), std::back_inserter(times));
        return times;
      };
      keep(compare(in_turn, [&] { return loop(parts, workload); }), stages, workload, 1);
    }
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

  /// All at once.
  LayerTimes loop(std::span<const std::unique_ptr<LoopWorker>> workers, std::size_t workload) {
    const StageClocks clocks(workers.size());
    std::vector<int> running;
    for (const auto& worker : workers) {
      worker->begin_loop({workload, running.size(), workers.size()}, clocks);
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

  template <typename First, typename Second>
  static std::vector<Factor> compare(const First& first, const Second& second) {
    constexpr std::size_t least_rounds = 5;
    constexpr std::size_t least_to_agree = 10;
    constexpr std::size_t most_rounds = 40;
    constexpr std::chrono::seconds enough(4);
    const auto end = std::chrono::steady_clock::now() + enough;
    Rounds rounds;
    while (rounds.size() < least_rounds ||
           (rounds.size() < most_rounds && std::chrono::steady_clock::now() < end &&
            (rounds.size() < least_to_agree || overall_ratio(rounds).error > target_margin / 2))) {
      const int resumed = times_resumed();
      LayerTimes before = first();
      rounds.emplace_back(std::move(before), second());
      if (times_resumed() != resumed) rounds.pop_back();
    }
    return factors_between(rounds);
  }

  void keep(std::vector<Factor> found, int stages, std::size_t index, double times) {
    const Workload& workload = workloads_[index];
    for (std::size_t layer = 0; layer < found.size(); ++layer) {
      Factor& one = factors_.at(layer).emplace_back(found[layer]);
      one.stages = stages;
      one.factor *= times;
      if (workload.generates())
        std::tie(one.phase, one.batch) = std::pair(phase_of(workload), workload.batch);
    }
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
  LayerTimes times_;
  std::vector<std::vector<Factor>> factors_;
};

}  // namespace

std::vector<Factor> factors_between(const Rounds& rounds) {
  const Estimate overall = overall_ratio(rounds);
  std::vector<Factor> factors;
  double before_s = 0;
  double after_s = 0;
  for (std::size_t layer = 0; layer < rounds.at(0).first.size(); ++layer) {
    std::vector<double> times_s;
    std::vector<double> beyond_overall;
    for (const auto& [first, second] : rounds) {
      times_s.push_back(first[layer]);
      beyond_overall.push_back(second.at(layer) / first[layer] * sum_of(first) / sum_of(second));
    }
    factors.push_back({.factor = estimate_of(beyond_overall).drawn_to(1), .error = overall.error});
    before_s += summarise(times_s).p50;
    after_s += summarise(times_s).p50 * factors.back().factor;
  }
  for (Factor& one : factors) one.factor *= overall.drawn_to(1) * before_s / after_s;
  return factors;
}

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
      const std::vector<std::vector<Factor>> factors = Trial(setup, results, host, console).run();
      for (auto [range, row] : results.layer_rows) {
        row.factors = factors[range.first - 1];
        updates.rows.push_back({range, true, std::move(row)});
      }
    }
  } catch (const WorkerFailure& failure) {
    console.warning(std::string("the trial failed, so plans will only add up the rows: ") +
                    failure.what());
  }
  store.save(std::move(updates));
}

}  // namespace shardprof
