#include "orchestrator/plan/workloads/pipeline.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

/// Of the difference between two stages' times. What both have cancels; the rest is summed in full,
/// as layers that are timed together tend to err together.
std::optional<double> noise_between_s(const Problem& problem, const Stage& a, const Stage& b) {
  std::map<const LayerCost*, int> holders;
  for (const Stage* stage : {&a, &b}) {
    for (int layer = stage->layers.first; layer <= stage->layers.last; ++layer) {
      ++holders[&problem.types[stage->type].capacity.layers[layer - 1]];
    }
  }
  double noise_s = 0;
  for (const auto& [layer, count] : holders) {
    if (!layer->noise_s) return std::nullopt;
    if (count == 1) noise_s += *layer->noise_s;
  }
  return noise_s;
}

}  // namespace

Pipeline::Pipeline(PlanRequest asked, Scenario hosts)
    : request(std::move(asked)), scenario(std::move(hosts)) {}

std::map<Capability, std::string> Pipeline::obstacles() const {
  std::map<Capability, std::string> all{
      {Capability::steps, "--steps is for training; give --microbatches, or profile with --train"},
      {Capability::text, "--text is a prompt, but these results are of " + scenario.kind_text() +
                             "; profile with -p"}};
  if (scenario.layout.degree == 1) return all;
  for (const auto& [capability, cause] :
       {std::pair{Capability::run, "verify runs tensor ranks only for generation"},
        {Capability::emit, "no file of a stage can hold tensor ranks"},
        {Capability::run_emitted, "no file of a stage can hold tensor ranks"},
        {Capability::refine, "--refine does not measure tensor ranks"},
        {Capability::devices, "tensor ranks take the visible devices in order, and not --devices"},
        {Capability::fleet,
         "verify runs tensor ranks only on one machine, without mpirun or srun"}})
    all[capability] = std::string(cause) + "; give --tensor-parallel 1";
  return all;
}

Merit Pipeline::merit() const { return {samples_per_s(), throughput_text(samples_per_s())}; }

Load Pipeline::load() const {
  throw UsageError("a server generates text, but these results are of " + scenario.kind_text() +
                   "; profile with -p");
}

void Pipeline::require(Capability what) const {
  if (!can(what)) throw UsageError(obstacles().at(what));
}

std::string Pipeline::heading() const {
  const int degree = scenario.layout.degree;
  return printable(fmt::format(
      "{}: {} in {}{}, {}", scenario.model_name, counted(scenario.problem.layers(), "layer"),
      counted(std::ssize(plan.stages), "stage"),
      degree > 1 ? fmt::format(" of {} tensor ranks", degree) : "", description()));
}

PipelineCost Pipeline::cost(Period period) const {
  return cost_of(scenario.problem, plan.stages, period);
}

std::string Pipeline::tables(const Style& style) const { return stages_table(style, nullptr); }

std::string Pipeline::stages_table(const Style& style, const PipelineCost* prefill) const {
  const Stages& stages = plan.stages;
  const PipelineCost cost = this->cost({});
  constexpr int bar_width = 12;
  const std::vector<HostType>& types = scenario.problem.types;
  const bool has_speed = !scenario.is_of_stand_in();
  Table table({{"stage", Look::number},
               {"host"},
               {"type", Look::text, Table::unless_empty},
               {"layers", Look::number},
               {"first", Look::text, Table::unless_empty},
               {"last", Look::text, Table::unless_empty},
               {"prefill", Look::number, Table::unless_empty},
               {has_speed ? prefill != nullptr ? "decode" : "compute" : "load", Look::number},
               {"transfer", Look::number},
               {"", Look::bar},
               {"cache", Look::number, Table::unless_empty},
               {"memory", Look::number},
               {"headroom", Look::number}});
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const StageCost& stage = cost.stages[i];
    const double load = cost.load_of(stage);
    table.add(
        {std::to_string(i + 1), host,
         types.size() > 1 && types[type].name != host ? types[type].name : "", layers_cell(layers),
         scenario.names[layers.first - 1], scenario.names[layers.last - 1],
         prefill != nullptr && has_speed ? format_seconds(prefill->stages[i].compute_s) : "",
         has_speed ? format_seconds(stage.compute_s) : fmt::format("{:.0f}%", 100 * load),
         stage.transfer_s > 0 ? format_seconds(stage.transfer_s) : "-", style.bar(load, bar_width),
         prefill != nullptr ? format_bytes(stage.cache_bytes) : "",
         format_bytes(stage.memory_bytes),
         std::isfinite(stage.headroom_bytes) ? format_bytes(stage.headroom_bytes) : "-"});
  }
  return table.render(style);
}

Json Pipeline::stage_values(std::size_t stage, const StageCost& /*cost*/) const {
  return {{"device", devices_of(scenario, plan.stages).at(stage)}};
}

namespace {

/// Both are 0 unless this is generation, on hosts that all state their devices.
std::pair<std::int64_t, std::int64_t> devices_in_use(const Scenario& scenario,
                                                     const Stages& stages) {
  std::int64_t stated = 0;
  for (const ClusterType& type : scenario.cluster) {
    if (!type.resources.devices || !scenario.profiles.at(0).generation) return {};
    stated += *type.resources.devices * std::ssize(type.hosts);
  }
  return {std::ssize(stages) * scenario.layout.degree * scenario.replicas, stated};
}

}  // namespace

SummaryLines Pipeline::room() const {
  SummaryLines all{{scenario.layout.degree > 1 ? "Ranks" : "",
                    "each stage's memory is that of one of its ranks, and its time includes their "
                    "all-reduces",
                    {{"tensor_parallel", scenario.layout.degree}}}};
  if (const auto [used, stated] = devices_in_use(scenario, plan.stages); used < stated)
    all.push_back({"Idle", fmt::format("the plan uses {} of the {} devices", used, stated)});
  std::set<double> reserves;
  for (const Stage& stage : plan.stages)
    reserves.insert(scenario.problem.types[stage.type].capacity.reserve_bytes);
  if (*reserves.rbegin() == 0) return all;
  all.push_back({"Reserve", (reserves.size() > 1 ? "up to " : "") +
                                format_bytes(*reserves.rbegin()) +
                                " of each device is left free, beyond the headroom"});
  return all;
}

SummaryLines Pipeline::gain() const {
  auto [stages, gain, values] = even_split();
  values.update({{"partition", partition_text(stages)},
                 {"fits", gain.fits},
                 {"within_limits", gain.is_within_limits},
                 {"gain", gain.share},
                 {"noise", gain.noise ? Json(*gain.noise) : Json()},
                 {"beyond_noise", gain.noise ? Json(gain.share > *gain.noise) : Json()}});
  return {{"Gain", describe_gain(gain), {{"even_split", values}}}};
}

EvenSplit Pipeline::even_bottleneck(const Problem& problem) const {
  const Stages stages = split_evenly(problem, plan.stages);
  const PipelineCost even = cost_of(problem, stages);
  const PipelineCost cost = cost_of(problem, plan.stages);
  EvenSplit split{
      stages,
      {static_cast<int>(problem.hosts_for(stages.size())), even.fits, even.bottleneck_s()},
      {{"bottleneck_s", even.bottleneck_s()}}};
  split.gain.is_within_limits = even.latency_s <= request.limits.latency_s.value_or(unlimited);
  if (cost.bottleneck_s() == 0) return split;
  split.gain.share = even.bottleneck_s() / cost.bottleneck_s() - 1;
  // The gain is gone if any stage of the plan is as slow as the even split's slowest.
  double worst_s = cost.bottleneck_s();
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const auto noise_s = noise_between_s(problem, plan.stages[i], stages[even.slowest]);
    if (!noise_s) return split;
    worst_s = std::max(worst_s, cost.stages[i].compute_s + *noise_s);
  }
  split.gain.noise = worst_s / cost.bottleneck_s() - 1;
  return split;
}

Json Pipeline::intervals(const Problem& problem) const {
  const auto bottleneck_s = [&](Period period) {
    return cost_of(problem, plan.stages, period).bottleneck_s();
  };
  return {
      {"bottleneck_interval_s", interval_json(interval_of(problem, plan.stages, bottleneck_s))}};
}

std::string Pipeline::describe_intervals(const Json& intervals) const {
  std::vector<std::string> parts;
  for (const Metric& metric : metrics()) {
    if (metric.interval.empty()) continue;
    const Json& ends = intervals.at(metric.key.substr(0, metric.key.rfind('_')) + "_interval_s");
    if (ends.is_null()) continue;
    parts.push_back(fmt::format("{} to {} {}", format_seconds(ends[0]), format_seconds(ends[1]),
                                metric.interval));
  }
  if (parts.empty()) return "";
  return fmt::format("{}, in {:.0f}% of runs", join(parts, " and "), 100 * interval_level);
}

SummaryLine Pipeline::interval_line() const {
  const Json values = intervals(scenario.problem);
  const std::string text = describe_intervals(values);
  return {text.empty() ? "" : "Interval", text, values};
}

ConsumerPlan Pipeline::for_consumer(const std::string& format) const {
  return plan_for_consumer(scenario, plan.stages, format);
}

std::string Pipeline::describe_gap() const {
  const double seconds = objective_s(plan.stages);
  const std::string figure = objective_name();
  const char* start = "the problem is too large to search exactly, so this is the best plan found";
  if (seconds - *plan.bound_s <= 1e-9 * seconds) {
    return fmt::format("{}; none has a smaller {}, but one may need fewer hosts or less latency",
                       start, figure);
  }
  return fmt::format("{}; its {} is proven to be at most {:.2f}% above the best (lower bound: {})",
                     start, figure, std::ceil(1e4 * (seconds / *plan.bound_s - 1)) / 100,
                     format_seconds(*plan.bound_s));
}

void Pipeline::note_choice(const std::optional<std::string>& reason) {
  const int hosts = scenario.problem.usable_hosts();
  if (reason && std::ssize(plan.stages) < hosts && !plan.bound_s && !plan.is_preferred) {
    const char* place = scenario.seats.empty() ? "host" : "possible stage";
    notes.push_back(fmt::format("the plan uses {} of {}, as more would be no faster{}",
                                plan.stages.size(), counted(hosts, place), *reason));
  }
  if (plan.ties.empty()) return;
  const Stages& other = plan.ties.front();
  const std::string more =
      plan.ties.size() > 1 ? ", nor from " + counted(std::ssize(plan.ties) - 1, "other") : "";
  const char* why = !plan.is_preferred                  ? ""
                    : other.size() > plan.stages.size() ? "; it takes fewer hosts"
                                                        : "; it leaves more memory free";
  notes.push_back(
      fmt::format("the profile cannot tell this plan's speed from that of the partition {}{}{}",
                  partition_text(other), more, why));
}

Problem Pipeline::as_run(Transfers transfers, bool is_one_machine) const {
  Problem problem = scenario.as_profiled;
  problem.is_one_machine = is_one_machine;
  for (std::size_t type = 0; transfers == Transfers::free && type < problem.types.size(); ++type) {
    Capacity& capacity = problem.types[type].capacity;
    capacity.bytes_per_s = unlimited;
    capacity.latency_s = 0;
    capacity.set_hand_over(scenario.profiles[type].runtime.hand_over);
  }
  return problem;
}

std::vector<std::string> Pipeline::run_notes(Transfers transfers) const {
  const auto takes_time = [](const StageCost& stage) { return stage.transfer_s > 0; };
  std::vector<std::string> all;
  if (scenario.replicas > 1)
    all.push_back(fmt::format("one of the {} replicas is run", scenario.replicas));
  if (transfers == Transfers::free &&
      std::ranges::any_of(cost_of(scenario.problem, plan.stages).stages, takes_time))
    all.emplace_back("there is no network here, so the prediction leaves out the plan's transfers");
  return all;
}

Figures Pipeline::predicted_stages(const Problem& problem, const PipelineCost& cost) const {
  Figures figures{{"bottleneck_s", cost.bottleneck_s()}};
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const Stage& stage = plan.stages[i];
    Figures own{{"layer_start", stage.layers.first},
                {"layer_end", stage.layers.last},
                {"time_s", cost.stages[i].compute_s - cost.stages[i].hand_over_s},
                {"peak_rss_bytes", whole_bytes(cost.stages[i].memory_bytes)}};
    if (const Results& profile = scenario.profiles[stage.type]; profile.is_accelerated()) {
      const StageModel model = model_of(problem, stage);
      // Its weights are all on the host before they move.
      own["peak_rss_bytes"] = whole_bytes(model.buffer_bytes()) +
                              profile.runtime.resident_bytes.value_or(0) +
                              sum_layers(as_measured(profile), stage.layers).memory_bytes;
      own["peak_device_bytes"] = whole_bytes(model.device_bytes());
    }
    figures["stages"].push_back(std::move(own));
  }
  return figures;
}

// The memory is that of the first round, before the reference has been timed.
Figures Pipeline::measured_stages(const Streams& rounds) const {
  const std::vector<msg::Streamed>& first = rounds.front();
  Figures figures{{"bottleneck_s", 0.0}};
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const Stage& stage = plan.stages[i];
    const double time_s = median_of(rounds, i, &msg::Streamed::pass_s);
    Figures own{{"layer_start", stage.layers.first},
                {"layer_end", stage.layers.last},
                {"time_s", time_s},
                {"peak_rss_bytes", first[i].peak_rss_bytes}};
    const auto is_counted_with_it = [&](const msg::Streamed& other) {
      return other.driver && other.driver->account == first[i].driver->account;
    };
    if (first[i].driver &&
        std::ranges::count_if(first, is_counted_with_it) == scenario.problem.stages_per_host()) {
      own.update({{"peak_device_bytes", first[i].driver->bytes}, {"device_bytes_from", "driver"}});
    } else if (first[i].reserved_bytes) {
      // The allocator does not see the context.
      const double context_bytes = scenario.as_profiled.types[stage.type].capacity.runtime_bytes;
      own.update({{"peak_device_bytes", *first[i].reserved_bytes + whole_bytes(context_bytes)},
                  {"device_bytes_from", "allocator"}});
    }
    figures["bottleneck_s"] = std::max(figures["bottleneck_s"].get<double>(), time_s);
    figures["stages"].push_back(std::move(own));
  }
  return figures;
}

bool Pipeline::has_reference() const {
  return std::ranges::all_of(plan.stages, [&](const Stage& stage) {
    const Results& profile = scenario.profiles[stage.type];
    return profile.runtime.reference_s > 0 && !profile.is_refined();
  });
}

Figures Pipeline::predict_after_drift(Problem as_run,
                                      const std::vector<std::vector<double>>& rounds) const {
  for (std::size_t i = 0; i < plan.stages.size(); ++i) {
    const auto& [type, host, layers] = plan.stages[i];
    std::vector<double> times_s;
    times_s.reserve(rounds.size());
    for (const std::vector<double>& round : rounds) times_s.push_back(round[i % round.size()]);
    const double drift = summarise(times_s).p50 / *scenario.profiles[type].runtime.reference_s;
    Capacity& capacity = as_run.types[type].capacity;
    for (auto& [range, cost] : capacity.ranges) cost.variation = cost.prefill_variation = {};
    for (LayerCost& cost : std::span(capacity.layers).subspan(layers.first - 1, layers.size()))
      cost.variation = cost.prefill_variation = {drift};
  }
  return predict(as_run, 0);
}

std::vector<double> all_samples(const Streams& rounds, std::size_t stage,
                                const SamplesIn& samples_in) {
  std::vector<double> all;
  for (const std::vector<msg::Streamed>& round : rounds)
    std::ranges::copy(samples_in(round[stage]), std::back_inserter(all));
  return all;
}

double median_of(const Streams& rounds, std::size_t stage, const SamplesIn& samples_in) {
  return summarise(all_samples(rounds, stage, samples_in)).p50;
}

double record_time(Figures& figures, const std::string& key, const std::vector<double>& samples_s) {
  if (!samples_s.empty()) figures["samples"][key] = samples_s;
  return figures[key] = samples_s.empty() ? std::nan("") : summarise(samples_s).p50;
}

Json bytes_json(double bytes) { return bytes == unlimited ? Json() : Json(whole_bytes(bytes)); }

Json interval_json(const std::optional<Interval>& interval) {
  return interval ? Json::array({interval->low, interval->high}) : Json();
}

std::string describe_gain(const Gain& gain) {
  constexpr double least_shown = 0.0005;
  const std::string split = "an even split over " + counted(gain.hosts, "host");
  if (!gain.fits) return split + " does not fit in memory";
  if (!std::isfinite(gain.share)) return split + " needs a link that has no bandwidth";
  if (!gain.is_within_limits) return split + " is not within the limits";
  if (std::abs(gain.share) < least_shown) return "none; " + split + " is as fast";
  const std::string text =
      fmt::format("{:.1f}% {} throughput than {} ({})", 100 * std::abs(gain.share),
                  gain.share > 0 ? "more" : "less", split, format_seconds(gain.even_s));
  if (!gain.noise) return text + "; the profile has too few samples to tell its noise";
  return fmt::format("{}, which is {} the profile's noise of {:.1f}%", text,
                     std::abs(gain.share) > *gain.noise ? "larger than" : "within",
                     100 * *gain.noise);
}

std::string describe_stand_in(const Results& profile) {
  return printable(fmt::format(
      "not known, as the kernels for {} were not run; the stages are balanced by layers in {}",
      profile.settings.quantisation.text(), profile.dtype));
}

std::string requests_text(double per_s) {
  if (per_s <= 0 || !std::isfinite(per_s)) return rate_text(per_s, "requests");
  const double unit = std::pow(10, std::floor(std::log10(per_s)) - 2);
  return rate_text(std::floor(per_s / unit * (1 + 1e-12)) * unit, "requests");
}

std::string rate_text(double per_s, const char* unit) {
  if (!std::isfinite(per_s)) return "unlimited";
  return per_s < 999.5 ? fmt::format("{:.3g} {}/s", per_s, unit)
                       : fmt::format("{:.0f} {}/s", per_s, unit);
}

}  // namespace shardprof
