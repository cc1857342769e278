#include "orchestrator/profile/trial.hpp"

#include <fmt/format.h>
#include <numeric>
#include <ranges>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Rounds = std::vector<std::pair<LayerTimes, LayerTimes>>;
using Workers = std::vector<std::unique_ptr<LoopWorker>>;

constexpr std::size_t most_blocks = 8;
/// A core that has been idle takes about this long to regain the speed that a busy one has.
constexpr double waking_s = 0.1;
/// Two times that differ by more than this factor are not samples of the same thing.
constexpr double unlike = 1.25;

double sum_of(const LayerTimes& times) { return std::reduce(times.begin(), times.end()); }

std::vector<double> sums_of(const std::vector<LayerTimes>& passes) {
  std::vector<double> sums;
  std::ranges::transform(passes, std::back_inserter(sums), sum_of);
  return sums;
}

template <std::size_t Way>
std::vector<LayerTimes> way_of(const Rounds& rounds) {
  const auto passes = rounds | std::views::elements<Way>;
  return {passes.begin(), passes.end()};
}

/// A machine keeps one speed for several rounds, so only blocks of them are independent. Their
/// median leaves out a spell of other work, as that of `verify` does.
std::vector<double> by_block(const std::vector<double>& values, double Summary::* figure,
                             std::size_t most = most_blocks) {
  std::vector<double> figures;
  for (const std::vector<double>& block : blocks_of(values, std::min(values.size(), most)))
    figures.push_back(summarise(block).*figure);
  return figures;
}

/// With the hiccups that every block has, and without the spells that only a few have.
double usual_mean(const std::vector<double>& values) {
  return summarise(by_block(values, &Summary::mean)).p50;
}

Estimate overall_ratio(const Rounds& rounds) {
  std::vector<double> ratios;
  for (const auto& [first, second] : rounds) ratios.push_back(sum_of(second) / sum_of(first));
  return estimate_of(by_block(ratios, &Summary::p50));
}

Estimate usual_time(const std::vector<LayerTimes>& passes) {
  return estimate_of(by_block(sums_of(passes), &Summary::p50));
}

/// By layer, as far as the rounds show it beyond their noise: its own ratio over the overall one.
std::vector<double> shape_of(const Rounds& rounds) {
  std::vector<double> shape;
  for (std::size_t layer = 0; layer < rounds.at(0).first.size(); ++layer) {
    std::vector<double> beyond_overall;
    for (const auto& [first, second] : rounds)
      beyond_overall.push_back(second.at(layer) / first[layer] * sum_of(first) / sum_of(second));
    shape.push_back(estimate_of(beyond_overall).drawn_to(1));
  }
  return shape;
}

std::vector<double> times_of(std::size_t layer, const std::vector<LayerTimes>& passes) {
  std::vector<double> times_s;
  times_s.reserve(passes.size());
  for (const LayerTimes& pass : passes) times_s.push_back(pass.at(layer));
  return times_s;
}

/// Factors of that shape, which together put `overall` on those passes.
std::vector<Factor> by_layer(const std::vector<double>& shape, const Estimate& overall,
                             const std::vector<LayerTimes>& passes) {
  std::vector<Factor> factors;
  double before_s = 0;
  double after_s = 0;
  for (const double own : shape) {
    const double time_s = summarise(times_of(factors.size(), passes)).p50;
    before_s += time_s;
    after_s += time_s * own;
    factors.push_back({.factor = own, .error = overall.error});
  }
  for (Factor& one : factors) one.factor *= overall.value * before_s / after_s;
  return factors;
}

bool is_known(const Estimate& figure) { return figure.error / figure.value <= target_margin / 2; }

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

class Trial {
 public:
  Trial(const ProfileSetup& setup, const Results& results, ProfileHost& host, Console& console)
      : setup_(setup),
        results_(results),
        host_(host),
        console_(console),
        executor_(host.executor_for(setup.model, log_)),
        workloads_(trial_workloads(results)),
        evidence_(workloads_.size()),
        factors_(results.layers) {
    for (const auto& [range, row] : results.layer_rows) times_.push_back(row.time_s);
    for (const Workload& workload : workloads_)
      own_blocks_.push_back(pass_swings_of(results, workload));
  }

  /// By layer.
  std::vector<std::vector<Factor>> run() {
    const std::vector<std::vector<Factor>> alone = try_in_one_stage();
    const int threads = host_.platform().runtime.threads;
    const int most = std::min(default_threads(allowed_cpus()) / threads, results_.layers);
    for (const int stages : std::set{2, static_cast<int>(std::lround(std::sqrt(2 * most))), most}) {
      if (stages >= 2 && stages <= most && has_room(stages, 1))
        try_at_once(stages, threads, alone[0]);
    }
    for (std::size_t workload = 0; workload < workloads_.size(); ++workload)
      keep(with_evidence(alone[workload], workload), 1, workload);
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

  /// By workload.
  std::vector<std::vector<Factor>> try_in_one_stage() {
    // A cold start takes some 0.2 ms, and a longer layer gains as little from the caches.
    constexpr double long_layer_s = 0.01;
    constexpr int copies = 3;  // the whole model, the layers, and their twins
    constexpr double most_s = 4;
    const int layers = results_.layers;
    std::vector found(workloads_.size(), std::vector<Factor>(layers));
    if (layers == 1 || sum_of(times_) / layers > long_layer_s || !has_room(layers + 1, copies))
      return found;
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
      // Rows that are largely cold starts have swings that a stage does not.
      if (overall_ratio(rounds[workload]).drawn_to(1) < 1 / unlike) {
        found[workload] = in_place_of_rows(
            workload, run_on(whole, {.workload = workload, .timed_s = waking_s}, most_s));
      } else {
        found[workload] = factors_between(rounds[workload]);
        add_evidence(workload, way_of<1>(rounds[workload]));
      }
    }
    return found;
  }

  double row_s(std::size_t layer, std::size_t workload) const {
    const Row& row = *results_.layer_row(static_cast<int>(layer) + 1);
    return workload == 0 ? row.time_s : Curves::of(row, results_).at(workloads_[workload]).time_s;
  }

  /// The factors that turn the rows into those passes of the whole model.
  std::vector<Factor> in_place_of_rows(std::size_t workload,
                                       const std::vector<LayerTimes>& passes) {
    std::vector<Factor> found(times_.size());
    double medians_s = 0;
    for (std::size_t layer = 0; layer < found.size(); ++layer) {
      const std::vector<double> times_s = times_of(layer, passes);
      const double median_s = summarise(times_s).p50;
      medians_s += median_s;
      if (const double own_s = row_s(layer, workload); own_s > 0)
        found[layer].factor = median_s / own_s;
      if (workload == 0) found[layer].samples_s = by_block(times_s, &Summary::p50);
    }
    own_blocks_[workload] = by_block(sums_of(passes), &Summary::mean);
    for (double& seconds : own_blocks_[workload]) seconds /= medians_s;
    return found;
  }

  void add_evidence(std::size_t workload, const std::vector<LayerTimes>& passes) {
    std::ranges::copy(by_block(sums_of(passes), &Summary::mean),
                      std::back_inserter(evidence_[workload]));
  }

  /// The trial's passes show the machine's speed for longer than the rows' alone do, so both count.
  std::vector<Factor> with_evidence(std::vector<Factor> found, std::size_t index) {
    double rows_s = 0;
    for (std::size_t layer = 0; layer < found.size(); ++layer)
      rows_s += found[layer].factor * row_s(layer, index);
    std::vector<double> blocks = own_blocks_[index];
    const double of_rows = summarise(blocks).p50;
    const double share = static_cast<double>(blocks.size()) /
                         static_cast<double>(blocks.size() + evidence_[index].size());
    for (const double seconds : evidence_[index]) blocks.push_back(seconds / rows_s);
    const double change = summarise(blocks).p50;
    const double gap = share < 1 ? std::log(summarise(evidence_[index]).p50 / rows_s / of_rows) : 0;
    for (Factor& one : found) {
      one.factor *= change;
      one.error = std::hypot(one.error * share, gap * std::sqrt(share * (1 - share)));
    }
    range_factors_.push_back(labelled({.factor = change}, 1, index));
    return found;
  }

  void try_at_once(int stages, int threads, const std::vector<Factor>& alone) {
    show(fmt::format("{} stages at once", stages));
    const std::vector<LayerRange> ranges = equal_parts(times_, stages);
    const Workers parts = start(ranges);
    const std::vector<Cpus> cores = cores_of(allowed_cpus());
    for (int stage = 0; stage < stages; ++stage) {
      Cpus own;
      for (int i = 0; i < threads; ++i) own.insert(*cores.at(stage * threads + i).begin());
      parts[stage]->pin_to(own);
    }
    // Waking cancels in the ratio of two turns, but not in their speed or in its swings. In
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
          runs_on ? run_on(parts, {.timed_s = timed_s}, longest_s) : way_of<1>(rounds);
      // A queue evens out a few passes, but a token has to wait for the one before it.
      const double passes = std::max(1.0, timed_s * stages / sum_of(at_once[0]));
      const double slack = results_.generation ? 1 : std::ceil(queue_slots / passes);
      const double waiting = waiting_factor(at_once, ranges, static_cast<std::size_t>(slack));
      std::vector<Factor> found =
          runs_on ? after_running_on(rounds, at_once, alone) : factors_between(rounds);
      for (Factor& one : found) one.factor *= waiting;
      keep(found, stages, workload);
      // Smaller parts may fit in a cache that a larger stage does not.
      if (!runs_on && stages == 2) add_evidence(workload, way_of<0>(rounds));
    }
  }

  std::vector<Factor> after_running_on(const Rounds& turns, const std::vector<LayerTimes>& at_once,
                                       const std::vector<Factor>& alone) {
    constexpr double instant_s = 1e-9;
    LayerTimes alone_s;
    for (const Factor& one : alone)
      alone_s.push_back(std::max(one.factor * times_[alone_s.size()], instant_s));
    // These count twice as much as the rows, and replace passes that began on an idle core.
    evidence_[0] = by_block(sums_of(at_once), &Summary::mean, 2 * most_blocks);
    const Estimate sharing = sharing_after(
        overall_ratio(turns), summarise(evidence_[0]).p50,
        {sum_of(alone_s) * summarise(own_blocks_[0]).p50, usual_time(way_of<0>(turns)).value});
    for (double& seconds : evidence_[0]) seconds /= sharing.value;
    Rounds rounds;
    for (const LayerTimes& pass : at_once) rounds.emplace_back(alone_s, pass);
    // In turns one core has been idle for longer than the other, and later one may be disturbed.
    // So layers differ only as far as both agree.
    std::vector<double> shape = shape_of(turns);
    const std::vector<double> later = shape_of(rounds);
    for (std::size_t layer = 0; layer < shape.size(); ++layer)
      shape[layer] = summarise({1, shape[layer], later[layer]}).p50;
    return by_layer(shape, sharing, {alone_s});
  }

  /// All at once and without a break, in such rounds, until their speed is known.
  std::vector<LayerTimes> run_on(const Workers& parts, const msg::Loop& round, double most_s) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<LayerTimes> rounds;
    while (!is_enough(rounds.size(), start, most_s, [&] { return is_known(usual_time(rounds)); })) {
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

  /// For each of so many workloads. They take turns too, so that a spell of other work cannot fall
  /// on all the rounds of one.
  template <typename First, typename Second>
  static std::vector<Rounds> take_turns(const First& first, const Second& second,
                                        std::size_t workloads, double most_s) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<Rounds> all(workloads);
    const auto is_done = [&](const Rounds& rounds) {
      return is_enough(rounds.size(), start, most_s, [&] {
        return is_known(overall_ratio(rounds)) && is_known(usual_time(way_of<0>(rounds)));
      });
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
  /// By workload: the `pass_swings_of` the rows, or of what has taken their place.
  std::vector<std::vector<double>> own_blocks_;
  /// By workload: each block's mean pass of the whole model, timed while nothing else ran.
  std::vector<std::vector<double>> evidence_;
  LayerTimes times_;
  std::vector<std::vector<Factor>> factors_;
  std::vector<Factor> range_factors_;
};

}  // namespace

std::vector<Factor> factors_between(const Rounds& rounds) {
  const Estimate overall = overall_ratio(rounds);
  return by_layer(shape_of(rounds), {overall.drawn_to(1), overall.error}, way_of<0>(rounds));
}

Estimate sharing_after(const Estimate& in_turns, double at_once_s, std::array<double, 2> alone_s) {
  std::ranges::sort(alone_s);
  const double factor = in_turns.drawn_to(1);
  // Sharing less can take a slowdown away, but only a faster machine gains beyond that.
  const double later = std::max(at_once_s / std::clamp(at_once_s / factor, alone_s[0], alone_s[1]),
                                std::min(factor, 1.0));
  const double change = std::abs(std::log(later / factor));
  return change > std::log(unlike) ? Estimate{later, change / 2} : Estimate{factor, in_turns.error};
}

double waiting_factor(const std::vector<LayerTimes>& rounds, const std::vector<LayerRange>& parts,
                      std::size_t slack) {
  std::vector<double> slowest(rounds.size() - slack + 1);  // by run of rounds
  for (const LayerRange& part : parts) {
    std::vector<double> times_s(slowest.size());
    for (std::size_t run = 0; run < slowest.size(); ++run) {
      for (const LayerTimes& at_once : std::span(rounds).subspan(run, slack))
        times_s[run] += std::reduce(at_once.begin() + part.first - 1, at_once.begin() + part.last);
    }
    const double mean_s = usual_mean(times_s);
    for (std::size_t run = 0; run < slowest.size(); ++run)
      slowest[run] = std::max(slowest[run], times_s[run] / mean_s);
  }
  return usual_mean(slowest);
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
