#include "orchestrator/report/comparison.hpp"

#include <cmath>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <limits>
#include <set>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/model_source.hpp"
#include "orchestrator/profile/stopping.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/statistics.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

/// How far two readings of the same thing may differ: by a share, and at least by some bytes.
struct MemoryNoise {
  double share = 0;
  double bytes = 0;
};

/// Loading one shard twice differs by a few pages.
constexpr MemoryNoise exact_count{0.01, 200'000};
/// These include libraries' buffers, and blocks that are taken in steps of 2 MB.
constexpr MemoryNoise process_reading{0.05, 5'000'000};

Change memory_change(double before, double after, const MemoryNoise& usual = exact_count) {
  const double noise = std::max(usual.share * before, usual.bytes);
  return {before, after, before > 0 ? noise / before : 0, std::abs(after - before) > noise};
}

std::vector<std::pair<std::string, Change>> other_memory_changes(const Row& before,
                                                                 const Row& after) {
  using Bytes = std::optional<std::uint64_t>;
  std::vector<std::pair<std::string, Change>> changes;
  const auto add = [&](const std::string& key, const Bytes& old, const Bytes& now) {
    if (!old || !now) return;
    const bool is_of_process = key == "peak_rss_bytes" || key == "overhead_bytes" ||
                               key == "device_reserved_bytes" || key == "device_library_bytes";
    changes.emplace_back(key, memory_change(static_cast<double>(*old), static_cast<double>(*now),
                                            is_of_process ? process_reading : exact_count));
  };
  add("weights_bytes", before.weights_bytes, after.weights_bytes);
  for_each_field<MemoryFigures>([&](const auto& field) {
    add(field.key, before.memory.*field.member, after.memory.*field.member);
  });
  add("kv_bytes_per_token", before.kv_bytes_per_token, after.kv_bytes_per_token);
  if (before.kv_bytes_per_token && after.kv_bytes_per_token) {
    Change& cache = changes.back().second;
    cache = {cache.before, cache.after, 0, cache.before != cache.after};
  }
  add("overhead_bytes", before.overhead_bytes, after.overhead_bytes);
  add("saved_bytes", before.insight.saved_bytes, after.insight.saved_bytes);
  if (before.training && after.training) {
    add("gradient_bytes", before.training->gradient_bytes, after.training->gradient_bytes);
    add("optimizer_bytes", before.training->optimizer_bytes, after.training->optimizer_bytes);
  }
  if (before.insight.growth && after.insight.growth) {
    const auto leak = [](const Row& row) {
      return row.insight.leaks() ? row.insight.growth->bytes_per_pass : 0;
    };
    Change change = memory_change(leak(before), leak(after));
    change.is_real = change.is_real || before.insight.leaks() != after.insight.leaks();
    changes.emplace_back("growth_per_pass_bytes", change);
  }
  return changes;
}

/// The layer of `before` for each of `after` that has one.
std::map<int, int> match_layers(const Results& before, const Results& after) {
  std::multimap<std::string, int> unmatched;
  for (const auto& [range, row] : before.layer_rows) unmatched.emplace(row.name, range.first);
  std::map<int, int> matches;
  for (const auto& [range, row] : after.layer_rows) {
    if (before.layers == after.layers) {
      if (before.layer_row(range.first) != nullptr) matches[range.first] = range.first;
      continue;
    }
    // In models that are cut differently, a name says only where a layer starts.
    const auto found = unmatched.lower_bound(row.name);
    if (row.name.empty() || found == unmatched.end() || found->first != row.name ||
        before.layer_row(found->second)->shape_out != row.shape_out) {
      continue;
    }
    matches[range.first] = found->second;
    unmatched.erase(found);
  }
  return matches;
}

bool is_whole(const Results& results) { return std::ssize(results.layer_rows) == results.layers; }

/// Of those layers alone, unless both sets are whole.
LayerSum total_of(const Results& results, const std::set<int>& matched, bool are_whole) {
  return are_whole ? sum_layers(results, {1, results.layers}) : sum_chosen_layers(results, matched);
}

std::vector<int> layers_outside(const Results& results, const std::set<int>& matched) {
  std::vector<int> layers;
  for (const auto& [range, row] : results.layer_rows) {
    if (!matched.contains(range.first)) layers.push_back(range.first);
  }
  return layers;
}

// How much two runs of the same thing differ. docs/explaining.md lists the main thresholds.
//
// The samples of one run do not show that: a process has its own luck with memory and caches, and
// the whole machine drifts. But most layers do not change, so how their ratios scatter shows the
// first, and what they share shows the second. Ratios are in logarithms throughout.

using RowPair = std::pair<const Row*, const Row*>;

constexpr double least_noise = 0.08;
constexpr double least_drift = 0.04;
constexpr double largest_drift = 0.26;  // 30%
/// What waking a process can add, however short its layer.
constexpr double least_noise_s = 5e-6;
constexpr double deviations = 3.5;
constexpr std::size_t layers_for_drift = 3;
constexpr std::size_t layers_for_scatter = 8;
/// With fewer a row tells nothing of its noise, and is taken to be very noisy.
constexpr std::size_t samples_for_noise = 3;
constexpr double unknown_margin = 0.25;
constexpr double unknown_spread = 0.5;

double median(const std::vector<double>& values) { return summarise(values).p50; }

double log_ratio(double before_s, double after_s) {
  constexpr double instant_s = 1e-9;
  return std::log(std::max(after_s, instant_s)) - std::log(std::max(before_s, instant_s));
}

double log_ratio(const RowPair& pair) {
  return log_ratio(pair.first->in_stage_s(), pair.second->in_stage_s());
}

double margin_of(const RowPair& pair) {
  const auto of_row = [](const Row* row) {
    const std::vector<double>& samples = row->samples.in_stage_s();
    return samples.size() < samples_for_noise ? unknown_margin : summarise(samples).margin();
  };
  return std::hypot(of_row(pair.first), of_row(pair.second));
}

/// From the fastest sample to the 90th percentile.
double spread_of(const Row* row) {
  const std::vector<double>& samples = row->samples.in_stage_s();
  const Summary summary = summarise(samples);
  if (samples.size() < samples_for_noise || summary.p50 <= 0) return unknown_spread;
  return log_ratio(summary.min, summary.p90);
}

/// Without what a round added to all its rows alike. On a machine whose speed jumps, that is most
/// of a row's noise. Rows are taken to share rounds if they have as many samples, from one group.
Rows without_slow_rounds(Rows rows) {
  std::map<std::tuple<std::string, int, std::size_t>, std::vector<Row*>> groups;
  for (auto& [range, row] : rows) {
    const std::vector<double>& samples = row.samples.in_stage_s();
    // Rows that share one time would make the scatter among the layers look smaller than it is.
    // Only their first samples are of the same rounds, since afterwards they take turns.
    if (row.pool && !row.same_as && !samples.empty()) {
      const std::size_t together = std::min<std::size_t>(samples.size(), least_samples);
      Samples own{{samples.begin(), samples.begin() + static_cast<std::ptrdiff_t>(together)}};
      row.time_s = median(samples);
      row.compute_s.reset();
      row.samples = std::move(own);
    }
    const std::vector<double>& kept = row.samples.in_stage_s();
    if (row.same_as || kept.size() < samples_for_noise || std::ranges::min(kept) <= 0) continue;
    groups[{row.host, row.group ? row.group->number : 0, kept.size()}].push_back(&row);
  }
  for (const auto& [key, members] : groups) {
    if (members.size() < layers_for_scatter) continue;
    std::vector<std::vector<double>> shares(std::get<2>(key));  // by round
    for (const Row* row : members) {
      const std::vector<double>& samples = row->samples.in_stage_s();
      const double usual_s = median(samples);
      for (std::size_t round = 0; round < samples.size(); ++round)
        shares[round].push_back(samples[round] / usual_s);
    }
    std::vector<double> slowness(shares.size());
    std::ranges::transform(shares, slowness.begin(), median);
    for (Row* row : members) {
      std::vector<double> samples = row->samples.in_stage_s();
      const double before_s = median(samples);
      std::ranges::transform(samples, slowness, samples.begin(), std::divides());
      *row = {.time_s = row->in_stage_s() * median(samples) / before_s, .samples = {samples}};
    }
  }
  return rows;
}

struct RatioGroup {
  double centre = 0;
  double deviation = 0;
};

/// The layers that have not changed, which may be under half: of the tightest groups, that nearest
/// to no change.
RatioGroup find_unchanged(std::vector<double> ratios) {
  constexpr double share = 0.4;
  constexpr double deviations_across = 0.8;  // of the tightest such share of a normal sample
  std::ranges::sort(ratios);
  const auto members = static_cast<std::size_t>(share * static_cast<double>(ratios.size()));
  const std::size_t reach = std::max<std::size_t>(members, 2) - 1;
  double tightest = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i + reach < ratios.size(); ++i) {
    tightest = std::min(tightest, ratios[i + reach] - ratios[i]);
  }
  RatioGroup group{std::numeric_limits<double>::infinity(), tightest / deviations_across};
  for (std::size_t i = 0; i + reach < ratios.size(); ++i) {
    const double centre = (ratios[i] + ratios[i + reach]) / 2;
    const bool is_tight = ratios[i + reach] - ratios[i] <= tightest + least_noise / 2;
    if (is_tight && std::abs(centre) < std::abs(group.centre)) group.centre = centre;
  }
  const double near = std::max(deviations * group.deviation, least_noise);
  std::erase_if(ratios, [&](double ratio) { return std::abs(ratio - group.centre) > near; });
  group.centre = median(ratios);
  return group;
}

class RunNoise {
 public:
  /// In a rerun, of the same model with the same settings, far more is put down to the machine.
  /// `steady` are the same pairs without their slow rounds.
  RunNoise(const std::vector<RowPair>& pairs, const std::vector<RowPair>& steady, bool is_rerun,
           bool ignores_drift)
      : ignores_drift_(ignores_drift) {
    std::vector<double> ratios;
    ratios.reserve(steady.size());
    std::vector<double> margins;
    std::vector<double> spreads;
    for (const RowPair& pair : steady) ratios.push_back(log_ratio(pair));
    for (const RowPair& pair : pairs) {
      margins.push_back(margin_of(pair));
      spreads.push_back(std::max(spread_of(pair.first), spread_of(pair.second)));
    }
    usual_margin_ = median(margins);
    // A machine whose speed wanders within a run does so between runs too.
    most_drift_ = std::min(least_drift + (pairs.empty() ? unknown_spread : median(spreads)) / 2,
                           largest_drift);
    if (pairs.size() < layers_for_drift) return;
    const RatioGroup unchanged = find_unchanged(std::move(ratios));
    const double limit = is_rerun ? std::log(2.0) : most_drift_;
    drift_ = ignores_drift ? unchanged.centre : std::clamp(unchanged.centre, -limit, limit);
    if (pairs.size() >= layers_for_scatter) scatter_ = unchanged.deviation;
  }

  double drift() const { return std::expm1(drift_.value_or(0)); }

  Change of_layer(const RowPair& measured, const RowPair& pair) const {
    const double margin = margin_of(pair);
    double noise = std::max(least_noise, scatter_ ? margin : 1.5 * margin);
    if (scatter_) noise = std::max(noise, deviations * *scatter_);
    if (!drift_) noise = std::max(noise, most_drift_);
    Change change{pair.first->in_stage_s(), pair.second->in_stage_s(), std::expm1(noise)};
    const double ratio = log_ratio(pair);
    const double own = ratio - drift_.value_or(0);
    // A layer that merely stayed behind as the others moved has not changed.
    const bool has_moved = own * ratio > 0 && std::abs(ratio) > least_noise / 2;
    const double expected_s = change.before * (ignores_drift_ ? 1 + drift() : 1);
    change.is_real = std::abs(own) > noise && (has_moved || ignores_drift_) &&
                     std::abs(change.after - expected_s) > least_noise_s;
    change.before = measured.first->in_stage_s();
    change.after = measured.second->in_stage_s();
    change.correction = std::exp(ratio - log_ratio(measured));
    return change;
  }

  Change of_total(double before_s, double after_s) const {
    const double noise = std::max(most_drift_, usual_margin_);
    const double expected_s = before_s * (ignores_drift_ ? 1 + drift() : 1);
    return {before_s, after_s, std::expm1(noise),
            std::abs(log_ratio(expected_s, after_s)) > noise &&
                std::abs(after_s - expected_s) > least_noise_s};
  }

 private:
  bool ignores_drift_;
  double most_drift_ = 0;
  std::optional<double> drift_;
  std::optional<double> scatter_;
  double usual_margin_ = 0;
};

void add_ranges(Comparison& comparison, const Rows& before, const Rows& after,
                const RunNoise& noise) {
  for (const auto& [range, now] : after) {
    if (!before.contains(range)) continue;
    const Row& old = before.at(range);
    const std::string subject = fmt::format("layers {}-{}", range.first, range.last);
    comparison.others.push_back({subject, "time", noise.of_layer({&old, &now}, {&old, &now})});
    comparison.others.push_back(
        {subject, "memory", memory_change(old.memory_mb * 1e6, now.memory_mb * 1e6)});
    for (const auto& [key, change] : other_memory_changes(old, now))
      comparison.others.push_back({subject, key, change});
  }
}

void add_runtime(Comparison& comparison, const RuntimeCosts& before, const RuntimeCosts& after) {
  for_each_field<RuntimeCosts>([&]<typename Value>(const Field<RuntimeCosts, Value>& field) {
    if constexpr (std::is_same_v<Value, std::optional<std::uint64_t>>) {
      const auto& old = before.*field.member;
      const auto& now = after.*field.member;
      if (!old || !now) return;
      comparison.others.push_back(
          {"the runtime", field.key,
           memory_change(static_cast<double>(*old), static_cast<double>(*now), process_reading)});
    }
  });
}

void add_lost_keys(Comparison& comparison, const Row& before, const Row& after) {
  const auto kept = other_memory_changes(before, after);
  for (const auto& [key, change] : other_memory_changes(before, before)) {
    if (std::ranges::count(kept, key, &std::pair<std::string, Change>::first) == 0)
      comparison.keys_only_before.insert(key);
  }
}

/// Rows that only repeat others would make the scatter look smaller than it is.
std::vector<RowPair> without_copies(const std::vector<RowPair>& rows,
                                    const std::vector<RowPair>& as_read) {
  std::vector<RowPair> kept;
  for (std::size_t i = 0; i < rows.size(); ++i) {
    if (!as_read[i].first->same_as || !as_read[i].second->same_as) kept.push_back(rows[i]);
  }
  return kept;
}

Comparison compare_main_figures(const Results& before, const Results& after, bool ignores_drift) {
  const Rows steady_before = without_slow_rounds(before.layer_rows);
  const Rows steady_after = without_slow_rounds(after.layer_rows);
  std::vector<RowPair> pairs;
  std::vector<RowPair> steady;
  std::set<int> earlier;
  std::set<int> later;
  for (const auto& [layer, other] : match_layers(before, after)) {
    pairs.emplace_back(before.layer_row(other), after.layer_row(layer));
    steady.emplace_back(&steady_before.at({other, other}), &steady_after.at({layer, layer}));
    earlier.insert(other);
    later.insert(layer);
  }
  const std::vector<Conflict> differences = find_all_differences(before, after);
  const auto is_a_move = [](const Conflict& one) {
    return one.what == "model_path" || one.what == "model_source";
  };
  const RunNoise noise(without_copies(pairs, pairs), without_copies(steady, pairs),
                       before.settings.model_hash && std::ranges::all_of(differences, is_a_move),
                       ignores_drift);
  Comparison comparison{.drift = noise.drift(),
                        .ignores_drift = ignores_drift,
                        .only_before = layers_outside(before, earlier),
                        .only_after = layers_outside(after, later),
                        .has_same_layers = before.layers == after.layers,
                        .differences = differences};
  for (const int layer : later) {
    const RowPair& pair = pairs[comparison.layers.size()];
    const auto& [old, now] = pair;
    comparison.layers.push_back({layer, now->name.empty() ? old->name : now->name,
                                 noise.of_layer(pair, steady[comparison.layers.size()]),
                                 memory_change(old->memory_mb * 1e6, now->memory_mb * 1e6),
                                 other_memory_changes(*old, *now)});
    comparison.layers.back().same_as = {old->same_as, now->same_as};
    add_lost_keys(comparison, *old, *now);
  }
  if (comparison.has_same_layers)
    add_ranges(comparison, before.range_rows, after.range_rows, noise);
  add_runtime(comparison, before.runtime, after.runtime);
  const bool are_whole = is_whole(before) && is_whole(after);
  const LayerSum old = total_of(before, earlier, are_whole);
  const LayerSum now = total_of(after, later, are_whole);
  comparison.total_time_s = noise.of_total(old.time_s, now.time_s);
  comparison.total_memory_bytes =
      memory_change(static_cast<double>(old.memory_bytes), static_cast<double>(now.memory_bytes));
  return comparison;
}

/// Results whose rows have that point's figures as their own. It has no row that lacks the point.
Results at_point(const Results& results, const Workload& workload) {
  Results chosen{.layers = results.layers, .system = results.system, .settings = results.settings};
  for (const auto& [range, row] : results.layer_rows) {
    const auto point = std::ranges::find(row.points, workload, &WorkloadPoint::workload);
    if (point == row.points.end()) continue;
    chosen.layer_rows[range] = {.name = row.name,
                                // A pool's layers have one point between them.
                                .same_as = row.pool && row.pool->first_layer != range.first
                                               ? row.pool->first_layer
                                               : row.same_as,
                                .shape_out = row.shape_out,
                                .time_s = point->time_s,
                                .compute_s = point->compute_s,
                                .memory = {point->peak_bytes},
                                .samples = point->samples};
  }
  return chosen;
}

void add_points(Comparison& comparison, const Results& before, const Results& after) {
  bool has_prefill = false;
  for (const Workload& workload : after.measured_workloads()) {
    const Comparison there = compare_main_figures(
        at_point(before, workload), at_point(after, workload), comparison.ignores_drift);
    if (there.layers.empty()) continue;
    comparison.points.emplace_back(workload, there.total_time_s);
    if (workload.kind != Workload::Kind::prefill || std::exchange(has_prefill, true)) {
      for (const LayerChange& layer : there.layers) {
        comparison.others.push_back(
            {fmt::format("layer {} in the {}", layer.layer, to_string(workload)), "peak_bytes",
             layer.other_memory.at(0).second});
      }
      continue;
    }
    for (const LayerChange& prefill : there.layers) {
      const auto layer = std::ranges::find(comparison.layers, prefill.layer, &LayerChange::layer);
      if (layer == comparison.layers.end()) continue;
      layer->prefill_s = prefill.time_s;
      layer->other_memory.emplace_back("prefill_peak_bytes", prefill.other_memory.at(0).second);
    }
  }
}

}  // namespace

Comparison compare_results(const Results& before, const Results& after, bool ignores_drift) {
  Comparison comparison = compare_main_figures(before, after, ignores_drift);
  if (before.generation && after.generation) add_points(comparison, before, after);
  return comparison;
}

ResultsFile read_with_layers(const std::string& path, Console& console) {
  if (looks_like_gguf(path))
    throw UsageError(path + " is a model; give it to `profile -M`, and compare the results");
  Results results = read_results(path);
  for (const std::string& warning : results.unused_keys) console.warning(warning);
  if (results.layer_rows.empty()) {
    throw Error(path + " has no rows of single layers; profile it with --mode individual");
  }
  return {path, std::move(results)};
}

Comparison compare_files(const ResultsFile& first, const ResultsFile& second, bool ignores_drift,
                         Console& console) {
  const auto& [before, earlier] = first;
  const auto& [after, later] = second;
  if (earlier.kind_text() != later.kind_text()) {
    const bool swaps = !earlier.generation && !earlier.training;
    throw Error(fmt::format("{} is of {} and {} of {}, so their times do not compare",
                            swaps ? after : before, (swaps ? later : earlier).kind_text(),
                            swaps ? before : after, (swaps ? earlier : later).kind_text()));
  }
  if (earlier.is_of_stand_in() || later.is_of_stand_in()) {
    throw Error(fmt::format(
        "the times in {} are of a stand-in for a quantised model, so they give no speed to "
        "compare; `show` has each file's memory",
        earlier.is_of_stand_in() ? before : after));
  }
  Comparison comparison = compare_results(earlier, later, ignores_drift);
  if (ignores_drift && comparison.layers.size() < layers_for_drift) {
    console.warning(fmt::format("--ignore-drift has no effect, as it takes {} layers to tell drift",
                                layers_for_drift));
  }
  if (comparison.layers.empty() && comparison.total_time_s.before == 0) {
    throw Error(before + " and " + after + " have no layer in common");
  }
  return comparison;
}

namespace {

std::string verdict(const Change& change, const char* more, const char* less) {
  if (!change.is_real) return "";
  return change.after > change.before ? more : less;
}

std::string time_verdict(Change change, const Comparison& comparison) {
  change.after *= change.correction;
  if (comparison.ignores_drift) change.before *= 1 + comparison.drift;
  return verdict(change, "slower", "faster");
}

std::string memory_verdict(const Change& change) { return verdict(change, "larger", "smaller"); }

std::string changes_table(const Comparison& comparison, const Style& style) {
  Table table({{"layer", Look::number},
               {"name"},
               {"time A", Look::number},
               {"time B", Look::number},
               {"change", Look::number},
               {"noise", Look::number},
               {"", Look::text, Table::unless_empty},
               {"memory A", Look::number},
               {"memory B", Look::number},
               {"change", Look::number},
               {"", Look::text, Table::unless_empty},
               {"A same as", Look::number, Table::unless_empty},
               {"B same as", Look::number, Table::unless_empty}});
  const auto cell = [](std::optional<int> layer) { return layer ? std::to_string(*layer) : ""; };
  const auto add = [&](const std::string& layer, const std::string& name, const Change& time,
                       const Change& memory, const SameAs& same_as) {
    table.add({layer, name, format_seconds(time.before), format_seconds(time.after),
               format_error(time.after, time.before), fmt::format("{:.0f}%", 100 * time.noise),
               time_verdict(time, comparison), format_bytes(memory.before),
               format_bytes(memory.after), format_error(memory.after, memory.before),
               memory_verdict(memory), cell(same_as.before), cell(same_as.after)});
  };
  for (const LayerChange& layer : comparison.layers) {
    add(std::to_string(layer.layer), layer.name, layer.time_s, layer.memory_bytes, layer.same_as);
  }
  add("", "total", comparison.total_time_s, comparison.total_memory_bytes, {});
  return table.render(style);
}

/// Only those that have changed.
std::string other_memory_table(const Comparison& comparison, const Style& style) {
  Table table({{"layer", Look::number},
               {"name"},
               {"other memory"},
               {"A", Look::number},
               {"B", Look::number},
               {"change", Look::number},
               {""}});
  for (const LayerChange& layer : comparison.layers) {
    for (const auto& [key, change] : layer.other_memory) {
      if (!change.is_real) continue;
      table.add({std::to_string(layer.layer), layer.name, key, format_bytes(change.before),
                 format_bytes(change.after), format_error(change.after, change.before),
                 memory_verdict(change)});
    }
  }
  const std::string text = table.render_unless_empty(style);
  return text.empty() ? "" : text + "\n";
}

/// The total at each point, and the layers whose prefill has changed.
std::string points_table(const Comparison& comparison, const Style& style) {
  Table table({{"also"},
               {"time A", Look::number},
               {"time B", Look::number},
               {"change", Look::number},
               {"noise", Look::number},
               {"", Look::text, Table::unless_empty}});
  const auto add = [&](const std::string& what, const Change& time) {
    table.add({what, format_seconds(time.before), format_seconds(time.after),
               format_error(time.after, time.before), fmt::format("{:.0f}%", 100 * time.noise),
               time_verdict(time, comparison)});
  };
  for (const auto& [workload, time] : comparison.points) add(to_string(workload), time);
  for (const LayerChange& layer : comparison.layers) {
    if (layer.prefill_s && layer.prefill_s->is_real)
      add(fmt::format("prefill of layer {}", layer.layer), *layer.prefill_s);
  }
  return comparison.points.empty() ? "" : table.render(style) + "\n";
}

std::string other_verdict(const OtherChange& other, const Comparison& comparison) {
  return other.is_time() ? time_verdict(other.change, comparison) : memory_verdict(other.change);
}

/// Only those that have changed.
std::string others_table(const Comparison& comparison, const Style& style) {
  Table table({{"also"},
               {"figure"},
               {"A", Look::number},
               {"B", Look::number},
               {"change", Look::number},
               {""}});
  for (const OtherChange& other : comparison.others) {
    const Change& change = other.change;
    if (!change.is_real) continue;
    const auto text = [&](double value) {
      return other.is_time() ? format_seconds(value) : format_bytes(value);
    };
    table.add({other.subject, other.key, text(change.before), text(change.after),
               format_error(change.after, change.before), other_verdict(other, comparison)});
  }
  const std::string text = table.render_unless_empty(style);
  return text.empty() ? "" : text + "\n";
}

/// Empty unless one side is compiled and the other is not.
std::string where_compiling_pays(const Comparison& comparison) {
  const auto runtimes = std::ranges::find(comparison.differences, "runtime", &Conflict::what);
  if (runtimes == comparison.differences.end() || comparison.layers.empty()) return "";
  const auto& [what, first, second] = *runtimes;
  if (first != aoti_name && second != aoti_name) return "";
  const bool is_after = second == aoti_name;
  const auto saved_s = [&](const Change& time) {
    return is_after ? time.before - time.after : time.after - time.before;
  };
  const Change& total = comparison.total_time_s;
  std::string text = fmt::format(
      "Compiled ({}), the layers take {:.0f}% of their time in {}", is_after ? 'B' : 'A',
      100 * (is_after ? total.after / total.before : total.before / total.after),
      is_after ? 'A' : 'B');
  const LayerChange& best = *std::ranges::max_element(
      comparison.layers, {}, [&](const LayerChange& layer) { return saved_s(layer.time_s); });
  if (saved_s(best.time_s) > 0) {
    text += fmt::format(". Layer {} saves the most, {}", best.layer,
                        format_seconds(saved_s(best.time_s)));
  }
  return text + ".\n";
}

std::string notes(const Comparison& comparison) {
  constexpr double least_shown = 0.01;
  const auto changed = std::ranges::count_if(comparison.layers, [](const LayerChange& layer) {
    return layer.time_s.is_real || layer.prefill_s.value_or(Change{}).is_real ||
           layer.memory_bytes.is_real ||
           std::ranges::any_of(layer.other_memory,
                               [](const auto& other) { return other.second.is_real; });
  });
  std::string text = fmt::format("{} of {} changed beyond the noise.\n", changed,
                                 counted(std::ssize(comparison.layers), "layer"));
  if (std::abs(comparison.drift) >= least_shown) {
    text += fmt::format(
        "Many layers moved by {:+.0f}% together, which may be the machine's doing, so each "
        "is judged apart from that.\n",
        100 * comparison.drift);
  }
  text += where_compiling_pays(comparison);
  if (!comparison.has_same_layers) text += "The layers differ, so they are matched by name.\n";
  for (const auto& [side, layers] :
       {std::pair{'A', &comparison.only_before}, {'B', &comparison.only_after}}) {
    if (!layers->empty())
      text += fmt::format("Only in {}: layer {}\n", side, fmt::join(*layers, ", "));
  }
  return text;
}

Json change_json(const Change& change, const std::string& word) {
  return {{"before", change.before},
          {"after", change.after},
          {"change", change.share()},
          {"noise", change.noise},
          {"verdict", word.empty() ? "same" : word}};
}

Json changes_json(Json entry, const Change& time, const Change& memory,
                  const Comparison& comparison) {
  entry["time_s"] = change_json(time, time_verdict(time, comparison));
  entry["memory_bytes"] = change_json(memory, memory_verdict(memory));
  return entry;
}

}  // namespace

std::string compare_table(const Comparison& comparison, const std::string& before,
                          const std::string& after, const Style& style) {
  Table differences({{"differs"}, {"A"}, {"B"}});
  for (const auto& [what, first, second] : comparison.differences)
    differences.add({what, first, second});
  return fmt::format("{}\n\n{}\n{}{}{}", style.bold(printable("A: " + before + ", B: " + after)),
                     changes_table(comparison, style),
                     points_table(comparison, style) + other_memory_table(comparison, style) +
                         others_table(comparison, style) + notes(comparison),
                     comparison.differences.empty() ? "" : "\n",
                     differences.render_unless_empty(style));
}

std::string compare_json(const Comparison& comparison) {
  Json layers = Json::array();
  for (const auto& [layer, name, time, memory, other_memory, prefill, same_as] :
       comparison.layers) {
    layers.push_back(changes_json({{"layer", layer}, {"name", name}}, time, memory, comparison));
    if (same_as.before) layers.back()["same_as"]["before"] = *same_as.before;
    if (same_as.after) layers.back()["same_as"]["after"] = *same_as.after;
    if (prefill)
      layers.back()["prefill_s"] = change_json(*prefill, time_verdict(*prefill, comparison));
    for (const auto& [key, change] : other_memory)
      layers.back()[key] = change_json(change, memory_verdict(change));
  }
  Json differences = Json::array();
  for (const auto& [what, first, second] : comparison.differences) {
    differences.push_back({{"key", what}, {"before", first}, {"after", second}});
  }
  Json json({{"layers", layers},
             {"total", changes_json(Json::object(), comparison.total_time_s,
                                    comparison.total_memory_bytes, comparison)},
             {"drift", comparison.drift},
             {"only_before", comparison.only_before},
             {"only_after", comparison.only_after},
             {"differences", differences}});
  for (const auto& [workload, time] : comparison.points) {
    json["points"].push_back({{"phase", phase_of(workload)},
                              {"batch", workload.batch},
                              {"context", workload.context},
                              {"time_s", change_json(time, time_verdict(time, comparison))}});
    if (workload.without_flash) json["points"].back()["without_flash_attention"] = true;
  }
  for (const OtherChange& other : comparison.others) {
    json["others"].push_back({{"of", other.subject}, {"key", other.key}});
    json["others"].back().update(change_json(other.change, other_verdict(other, comparison)));
  }
  return json_text(json);
}

}  // namespace shardprof
