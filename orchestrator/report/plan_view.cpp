#include "orchestrator/report/plan_view.hpp"

#include <cmath>
#include <fmt/format.h>
#include <ranges>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/choose_step.hpp"
#include "orchestrator/plan/formats.hpp"
#include "orchestrator/plan/llama_cpp.hpp"
#include "orchestrator/report/generation_view.hpp"
#include "orchestrator/report/training_view.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

std::string stages_table(const Scenario& scenario, const Stages& stages, const PipelineCost& cost,
                         const Style& style) {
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
               {has_speed ? scenario.generation ? "decode" : "compute" : "load", Look::number},
               {"transfer", Look::number},
               {"", Look::bar},
               {"cache", Look::number, Table::unless_empty},
               {"memory", Look::number},
               {"headroom", Look::number}});
  std::optional<PipelineCost> prefill;
  if (scenario.generation)
    prefill = cost_of(Serving(scenario.problem, *scenario.generation, 1).prefill(), stages);
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const StageCost& stage = cost.stages[i];
    const double load = cost.load_of(stage);
    table.add(
        {std::to_string(i + 1), host,
         types.size() > 1 && types[type].name != host ? types[type].name : "", layers_cell(layers),
         scenario.names[layers.first - 1], scenario.names[layers.last - 1],
         prefill && has_speed ? format_seconds(prefill->stages[i].compute_s) : "",
         has_speed ? format_seconds(stage.compute_s) : fmt::format("{:.0f}%", 100 * load),
         stage.transfer_s > 0 ? format_seconds(stage.transfer_s) : "-", style.bar(load, bar_width),
         prefill ? format_bytes(stage.cache_bytes) : "", format_bytes(stage.memory_bytes),
         std::isfinite(stage.headroom_bytes) ? format_bytes(stage.headroom_bytes) : "-"});
  }
  return table.render(style);
}

std::string place_cell(const Place& place) {
  const std::string host = place.host.empty() ? "" : place.host + ", ";
  if (place.device != "cpu") return host + place.device;
  return host + (place.cpus.size() == 1 ? "CPU " : "CPUs ") + cpus_text(place.cpus);
}

/// In a step of the one replica that is run.
double samples_run(const Verdict& verdict) {
  return static_cast<double>(verdict.scenario.batch_size) *
         verdict.scenario.problem.step->microbatches;
}

Json figures_json(const Verdict& verdict, const Figures& figures) {
  Json stages = Json::array();
  for (const StageFigures& stage : figures.stages) {
    const LayerRange& layers = verdict.stages[stages.size()].layers;
    stages.push_back(
        {{"layer_start", layers.first}, {"layer_end", layers.last}, {"time_s", stage.time_s}});
    if (stage.buffers) {
      stages.back()["weights_bytes"] = whole_bytes(stage.buffers->weights_bytes);
      stages.back()["compute_buffer_bytes"] = whole_bytes(stage.buffers->compute_bytes);
    } else {
      stages.back()["peak_rss_bytes"] = whole_bytes(stage.peak_rss_bytes);
    }
    if (stage.peak_device_bytes) {
      stages.back()["peak_device_bytes"] = whole_bytes(*stage.peak_device_bytes);
    }
    if (!stage.device_source.empty()) stages.back()["device_bytes_from"] = stage.device_source;
    if (figures.step_s) {
      stages.back().update({{"forward_s", stage.forward_s},
                            {"backward_s", stage.time_s - stage.forward_s},
                            {"optimizer_s", stage.optimizer_s},
                            {"recompute", verdict.predicted.stages[stages.size() - 1].recomputes}});
    }
    if (!figures.tokens) continue;
    stages.back()["prefill_s"] = stage.prefill_s;
    stages.back()["kv_cache_bytes"] = whole_bytes(stage.cache_bytes);
  }
  Json json{{"bottleneck_s", figures.bottleneck_s},
            {"samples_per_s", figures.tokens ? figures.tokens->tokens_per_s
                                             : verdict.scenario.batch_size / figures.bottleneck_s},
            {"stages", stages}};
  if (figures.step_s)
    json.update(
        {{"step_s", *figures.step_s}, {"samples_per_s", samples_run(verdict) / *figures.step_s}});
  if (!figures.samples_s.empty()) json["samples"] = figures.samples_s;
  if (const auto& tokens = figures.tokens) {
    const Generation& generation = verdict.scenario.generation.value();
    json.update({{"ttft_s", tokens->ttft_s},
                 {"tpot_s", tokens->tpot_s},
                 {"tokens_per_s", tokens->tokens_per_s},
                 {"sustained_tokens_per_s", tokens->sustained_tokens_per_s(generation)},
                 {"requests_per_s", tokens->requests_per_s(generation)}});
  }
  return json;
}

Gain gain_of(const Scenario& scenario, const Stages& stages) {
  const auto [even, time_s, is_within] = compare_with_even_split(scenario, stages);
  return {static_cast<int>(even.stages.size()),
          even.cost.fits,
          time_s,
          even.gain,
          even.noise,
          is_within};
}

std::string rate_text(double per_s, const char* unit) {
  if (!std::isfinite(per_s)) return "unlimited";
  return per_s < 999.5 ? fmt::format("{:.3g} {}/s", per_s, unit)
                       : fmt::format("{:.0f} {}/s", per_s, unit);
}

/// Empty if the profile has too few samples.
std::string describe_intervals(const Intervals& intervals,
                               const std::optional<Generation>& generation) {
  std::vector<std::string> parts;
  const auto add = [&](const std::optional<Interval>& interval, const char* what) {
    if (!interval) return;
    parts.push_back(fmt::format("{} to {} {}", format_seconds(interval->low),
                                format_seconds(interval->high), what));
  };
  if (!generation && !intervals.step) add(intervals.bottleneck, "for the bottleneck");
  add(intervals.step, "for a step");
  add(intervals.ttft, "for the first token");
  if (generation && generation->gen > 1) add(intervals.tpot, "per token");
  if (parts.empty()) return "";
  return fmt::format("{}, in {:.0f}% of runs", join(parts, " and "), 100 * interval_level);
}

/// A time that a verdict is about.
struct MainTime {
  const char* key;
  const char* name;
  double (*of)(const Figures&);
};

/// The last decides the throughput.
std::vector<MainTime> main_times(const Verdict& verdict) {
  const std::optional<Generation>& generation = verdict.scenario.generation;
  if (verdict.scenario.problem.step)
    return {{"step_s", "a step", [](const Figures& one) { return one.step_s.value(); }}};
  if (!generation)
    return {
        {"bottleneck_s", "the bottleneck", [](const Figures& one) { return one.bottleneck_s; }}};
  std::vector<MainTime> times{
      {"ttft_s", "the first token", [](const Figures& one) { return one.tokens->ttft_s; }},
      {"tpot_s", "the time per token", [](const Figures& one) { return one.tokens->tpot_s; }}};
  if (generation->gen == 1) times.pop_back();
  return times;
}

/// Of the interval, the drift and the rivals.
std::string verdict_lines(const Verdict& verdict) {
  std::string text = describe_intervals(verdict.predicted.intervals, verdict.scenario.generation);
  if (!text.empty()) text = "The prediction was " + text + ".\n";
  const std::vector<MainTime> times = main_times(verdict);
  for (const auto& [key, name, of] : times) {
    const Summary all = summarise(verdict.measured.samples_s.at(key));
    if (all.min == all.max) continue;
    text += fmt::format("During the run, {} was {} to {}, with a mean of {}.\n", name,
                        format_seconds(all.min), format_seconds(all.max), format_seconds(all.mean));
  }
  for (const auto& [key, name, of] : verdict.after_drift ? times : std::vector<MainTime>()) {
    text += fmt::format(
        "Of the error in {}, {} is the machine's drift since the profile, and {} remains.\n", name,
        format_error(of(verdict.predicted), of(*verdict.after_drift)),
        format_error(of(*verdict.after_drift), of(verdict.measured)));
  }
  const auto [key, name, of] = times.back();
  for (const Verdict& rival : verdict.rivals) {
    if (verdict.is_emitted && &rival == &verdict.rivals.back()) {
      const auto gain = [&](std::size_t i) {
        return format_error(rival.measured.stages[i].time_s, verdict.measured.stages[i].time_s);
      };
      text += fmt::format(
          "Layer by layer, {} was {}: the emitted stages gain {}. Stage by stage they gain {}.\n",
          name, format_seconds(of(rival.measured)),
          format_error(of(rival.measured), of(verdict.measured)),
          join(std::views::iota(std::size_t{0}, verdict.stages.size()), ", ", gain));
      continue;
    }
    text += fmt::format("With {}, {} was {}: the plan gains {}, where {} was predicted.\n",
                        partition_text(rival.stages), name, format_seconds(of(rival.measured)),
                        format_error(of(rival.measured), of(verdict.measured)),
                        format_error(of(rival.predicted), of(verdict.predicted)));
  }
  return text;
}

Json errors_json(const Verdict& verdict) {
  Json errors;
  for (const auto& [key, name, of] : main_times(verdict)) {
    const double predicted_s = of(verdict.predicted);
    const double measured_s = of(verdict.measured);
    const double after_s = verdict.after_drift ? of(*verdict.after_drift) : std::nan("");
    errors[key] = {{"total", predicted_s / measured_s - 1},
                   {"drift", predicted_s / after_s - 1},
                   {"model", after_s / measured_s - 1}};
  }
  return errors;
}

Json both_figures_json(const Verdict& verdict) {
  Json predicted = figures_json(verdict, verdict.predicted);
  predicted.update(intervals_json(verdict.predicted.intervals, verdict.scenario));
  return {{"predicted", predicted}, {"measured", figures_json(verdict, verdict.measured)}};
}

/// Each is a title and its line.
using SummaryLines = std::vector<std::pair<const char*, std::string>>;

SummaryLines forward_summary(const Scenario& scenario, const PipelineCost& cost) {
  const StageCost& slowest = cost.stages[cost.slowest];
  return {
      {"Bottleneck", fmt::format("{}, the {} of stage {}", format_seconds(cost.bottleneck_s()),
                                 slowest.transfer_s > slowest.compute_s ? "transfer" : "compute",
                                 cost.slowest + 1)},
      {"Throughput", throughput_text(scenario.batch_size / cost.bottleneck_s())},
      {"Latency", format_seconds(cost.latency_s)}};
}

SummaryLines training_summary(const Scenario& scenario, const Plan& plan,
                              const PipelineCost& cost) {
  const Step& step = scenario.problem.step.value();
  const double step_s = cost.step_s.value();
  double busy_s = 0;
  for (const StageCost& stage : cost.stages)
    busy_s += step.microbatches * stage.compute_s + stage.training->work.optimizer_s;
  const double idle =
      step_s > 0 ? 1 - busy_s / step_s / static_cast<double>(cost.stages.size()) : 0;
  SummaryLines lines{
      {"Step",
       fmt::format("{} for {}, with the stages idle for {:.0f}% of it", format_seconds(step_s),
                   counted(samples_in_step(scenario), "sample"), 100 * std::max(idle, 0.0))},
      {"Throughput", throughput_text(static_cast<double>(samples_in_step(scenario)) / step_s)}};
  if (step.replicas > 1) {
    const auto hosts = [](const std::vector<std::string>& replica) {
      return printable(join(replica, ", "));
    };
    lines.emplace_back("Replicas",
                       "the same stages also run on " +
                           join(other_replicas(scenario.problem, plan.stages), "; on ", hosts));
  }
  if (!plan.bound_s) lines.emplace_back("Search", "exact");
  return lines;
}

SummaryLines generation_summary(const Scenario& scenario, const Stages& stages) {
  const Generation& generation = scenario.generation.value();
  const TokenCost cost = token_cost(scenario, stages);
  const bool is_alone = generation.users == 1;
  SummaryLines lines{
      {"First token", format_seconds(cost.ttft_s) +
                          (is_alone ? "" : ", for the last of the users if all start at once")},
      {"Per token",
       format_seconds(cost.tpot_s) +
           (is_alone ? "" : ", with the users in " + counted(scenario.groups, "group"))},
      {"Throughput", describe_throughput(cost, generation)}};
  if (is_alone && generation.context == generation.prompt + generation.gen) return lines;
  lines.emplace(
      lines.begin() + 2, "Under load",
      fmt::format(
          "{} per token at a context of {}{}",
          format_seconds(loaded_tpot_s(scenario.problem, generation, scenario.groups, stages)),
          generation.context, is_alone ? "" : ", with the other users' prompts in between"));
  return lines;
}

SummaryLines memory_summary(const Scenario& scenario, const Stages& stages) {
  SummaryLines lines;
  std::set<double> reserves;
  for (const Stage& stage : stages)
    reserves.insert(scenario.problem.types[stage.type].capacity.reserve_bytes);
  if (const double most_bytes = *reserves.rbegin(); most_bytes > 0) {
    lines.emplace_back("Reserve", (reserves.size() > 1 ? "up to " : "") + format_bytes(most_bytes) +
                                      " of each device is left free, beyond the headroom");
  }
  if (!scenario.generation) return lines;
  const Generation& generation = *scenario.generation;
  if (const auto longest = longest_context(scenario.problem, generation, scenario.groups, stages)) {
    lines.emplace_back(
        "Context",
        fmt::format("up to {} tokens for each user, with prompts of up to {}, limited by {}",
                    *longest, generation.prompt,
                    *longest == generation.positions ? "the model's positions" : "memory"));
  }
  if (std::string room = describe_capacity(scenario, stages); !room.empty())
    lines.emplace_back("Capacity", std::move(room));
  return lines;
}

SummaryLines speed_summary(const Scenario& scenario, const Plan& plan, const PipelineCost& cost) {
  SummaryLines lines = scenario.generation ? generation_summary(scenario, plan.stages)
                       : cost.step_s       ? training_summary(scenario, plan, cost)
                                           : forward_summary(scenario, cost);
  if (std::string likely =
          describe_intervals(intervals_of(scenario, plan.stages), scenario.generation);
      !likely.empty())
    lines.emplace(lines.begin() + (scenario.generation ? 2 : 1), "Interval", std::move(likely));
  return lines;
}

SummaryLines gain_summary(const Scenario& scenario, const Plan& plan) {
  SummaryLines lines;
  if (scenario.llama_hosts.empty()) {
    const Gain gain = gain_of(scenario, plan.stages);
    const bool trades = scenario.objective == Objective::latency && scenario.generation &&
                        scenario.generation->users > 1 && gain.share < 0;
    lines.emplace_back(
        "Gain", describe_gain(gain) + (trades ? "; this plan is for a lone user's latency" : ""));
  } else {
    const std::string obstacle = obstacle_to_flags(scenario, plan.stages);
    lines.emplace_back("Gain", describe_speed_under_llama_cpp(scenario, plan.stages));
    lines.emplace_back("Flags", obstacle.empty() ? llama_cpp_flags(scenario, plan.stages)
                                                 : "none yet: " + printable(obstacle));
  }
  if (plan.bound_s) lines.emplace_back("Search", describe_gap(scenario, plan));
  return lines;
}

/// Empty for layers that were given as files.
std::string original_line(const Verdict& verdict, const Style& style) {
  if (!verdict.original) return "";
  if (!verdict.original->obstacle.empty())
    return "The original model was not compared: " + printable(verdict.original->obstacle) + ".\n";
  return fmt::format("The layers {} the original model.\n",
                     verdict.matches() ? "match" : style.red("do not match"));
}

/// It keeps its lines, but cannot drive the terminal.
std::string answer_text(const std::string& answer) {
  return "\n" + join(split(answer, '\n'), "\n", printable) + "\n";
}

}  // namespace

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

std::string describe_speed_under_llama_cpp(const Scenario& scenario, const Stages& stages) {
  const auto speed_of = [&](const Stages& own) {
    const TokenCost cost = token_cost(scenario, own);
    return token_rate_text(cost.tokens_per_s) + " after " + format_seconds(cost.ttft_s);
  };
  const Stages by_memory = split_by_memory(scenario);
  const auto size = [](const Stage& stage) {
    return fmt::format("{} on {}", layers_cell(stage.layers), printable(stage.host));
  };
  return fmt::format("{} for a prompt of {}; llama.cpp's own split by memory (layers {}) {}",
                     speed_of(stages), scenario.generation->prompt, join(by_memory, ", ", size),
                     can_be_predicted(scenario, by_memory) ? "gives " + speed_of(by_memory)
                     : cost_of(scenario.problem, by_memory).fits
                         ? "would send a cache between devices for every token"
                         : "does not fit, or was not measured");
}

std::string plan_heading(const Scenario& scenario, const Stages& stages) {
  return printable(
      fmt::format("{}: {} in {}, {}", scenario.model_name,
                  counted(scenario.problem.layers(), "layer"), counted(std::ssize(stages), "stage"),
                  scenario.generation     ? to_string(*scenario.generation)
                  : scenario.problem.step ? step_text(*scenario.problem.step, scenario.batch_size)
                                          : fmt::format("batch {}", scenario.batch_size)));
}

std::string throughput_text(double samples_per_s) { return rate_text(samples_per_s, "samples"); }

std::string token_rate_text(double tokens_per_s) { return rate_text(tokens_per_s, "tokens"); }

std::string describe_throughput(const TokenCost& cost, const Generation& generation) {
  return fmt::format("{} ({}) with a new prompt after each answer, and {} between prompts",
                     token_rate_text(cost.sustained_tokens_per_s(generation)),
                     rate_text(cost.requests_per_s(generation), "requests"),
                     token_rate_text(cost.tokens_per_s));
}

std::string describe_stand_in(const Results& profile) {
  return printable(fmt::format(
      "not known, as the kernels for {} were not run; the stages are balanced by layers in {}",
      profile.settings.quantisation.text(), profile.dtype));
}

std::string plan_table(const Scenario& scenario, const Plan& plan, const Style& style) {
  const PipelineCost cost = cost_of(scenario.problem, plan.stages);
  const bool has_speed = !scenario.is_of_stand_in();
  const bool draws_step = cost.step_s && has_speed;
  std::string text =
      style.bold(plan_heading(scenario, plan.stages)) + "\n\n" +
      (draws_step ? training_stages_tables : stages_table)(scenario, plan.stages, cost, style) +
      "\n";
  if (draws_step) text += schedule_picture(*scenario.problem.step, cost) + "\n";
  if (scenario.generation) text += plan_contexts_table(scenario, plan.stages, style) + "\n";
  SummaryLines lines = has_speed ? speed_summary(scenario, plan, cost)
                                 : SummaryLines{{"Speed", describe_stand_in(scenario.profiles[0])}};
  std::ranges::move(memory_summary(scenario, plan.stages), std::back_inserter(lines));
  if (has_speed) std::ranges::move(gain_summary(scenario, plan), std::back_inserter(lines));
  for (const auto& [title, line] : lines) text += fmt::format("{:<12}{}\n", title, line);
  return text;
}

namespace {

void add_comparison(Table& table, std::vector<std::string> cells, const char* what,
                    double predicted, double measured, const auto& format) {
  cells.resize(3);
  cells.insert(cells.end(),
               {what, format(predicted), format(measured), format_error(predicted, measured)});
  table.add(std::move(cells));
}

void add_verified_stage(Table& table, const Verdict& verdict, std::size_t i) {
  const StageFigures& predicted = verdict.predicted.stages[i];
  const StageFigures& measured = verdict.measured.stages[i];
  const std::vector<std::string> stage{std::to_string(i + 1), layers_cell(verdict.stages[i].layers),
                                       place_cell(verdict.places[i])};
  if (verdict.scenario.generation) {
    add_comparison(table, stage, "prefill", predicted.prefill_s, measured.prefill_s,
                   format_seconds);
    if (verdict.scenario.generation->gen > 1)
      add_comparison(table, {}, "decode", predicted.time_s, measured.time_s, format_seconds);
    add_comparison(table, {}, "cache", predicted.cache_bytes, measured.cache_bytes, format_bytes);
  } else if (verdict.gradients) {
    add_comparison(table, stage, "forward", predicted.forward_s, measured.forward_s,
                   format_seconds);
    add_comparison(table, {}, predicted.recomputes ? "backward, recomputing" : "backward",
                   predicted.time_s - predicted.forward_s, measured.time_s - measured.forward_s,
                   format_seconds);
    add_comparison(table, {}, "optimiser", predicted.optimizer_s, measured.optimizer_s,
                   format_seconds);
  } else {
    add_comparison(table, stage, "time", predicted.time_s, measured.time_s, format_seconds);
  }
  if (predicted.buffers && measured.buffers) {
    add_comparison(table, {}, "weights", predicted.buffers->weights_bytes,
                   measured.buffers->weights_bytes, format_bytes);
    add_comparison(table, {}, "compute buffer", predicted.buffers->compute_bytes,
                   measured.buffers->compute_bytes, format_bytes);
  } else {
    add_comparison(table, {}, "peak RSS", predicted.peak_rss_bytes, measured.peak_rss_bytes,
                   format_bytes);
  }
  if (predicted.peak_device_bytes && measured.peak_device_bytes) {
    add_comparison(table, {},
                   measured.device_source == "driver" ? "device memory" : "device memory*",
                   *predicted.peak_device_bytes, *measured.peak_device_bytes, format_bytes);
  }
}

}  // namespace

std::string verify_table(const Verdict& verdict, const Style& style) {
  const Scenario& scenario = verdict.scenario;
  Table table({{"stage", Look::number},
               {"layers", Look::number},
               {"on"},
               {""},
               {"predicted", Look::number},
               {"measured", Look::number},
               {"error", Look::number}});
  for (std::size_t i = 0; i < verdict.stages.size(); ++i) add_verified_stage(table, verdict, i);
  const std::string match = verdict.difference.empty() ? "match" : style.red("do not match");
  std::string ending;
  if (scenario.generation) {
    const TokenCost& predicted = verdict.predicted.tokens.value();
    const TokenCost& measured = verdict.measured.tokens.value();
    const Generation& generation = *scenario.generation;
    add_comparison(table, {"all"}, "first token", predicted.ttft_s, measured.ttft_s,
                   format_seconds);
    if (generation.gen > 1) {
      add_comparison(table, {}, "per token", predicted.tpot_s, measured.tpot_s, format_seconds);
      add_comparison(table, {}, "throughput", predicted.sustained_tokens_per_s(generation),
                     measured.sustained_tokens_per_s(generation), token_rate_text);
    }
    ending =
        fmt::format("The conversations were timed in {}. Their tokens {} the unsplit chain's.\n{}",
                    counted(verdict.timed_microbatches, "run"), match,
                    scenario.llama_hosts.empty()
                        ? ""
                        : "llama.cpp has put every layer on the planned device, with " +
                              llama_cpp_flags(scenario, verdict.stages) + "\n");
  } else if (const auto& check = verdict.gradients) {
    const double predicted_s = verdict.predicted.step_s.value();
    const double measured_s = verdict.measured.step_s.value();
    add_comparison(table, {"all"}, "step", predicted_s, measured_s, format_seconds);
    add_comparison(table, {}, "throughput", samples_run(verdict) / predicted_s,
                   samples_run(verdict) / measured_s, throughput_text);
    ending = fmt::format(
        "{} timed. The loss of {:.4g} and the gradients of one more {} the unsplit model's.\n",
        counted(verdict.timed_microbatches, "step") +
            (verdict.timed_microbatches > 1 ? " were" : " was"),
        check->loss, match);
  } else {
    const double predicted_s = verdict.predicted.bottleneck_s;
    const double measured_s = verdict.measured.bottleneck_s;
    add_comparison(table, {"all"}, "bottleneck", predicted_s, measured_s, format_seconds);
    add_comparison(table, {}, "throughput", scenario.batch_size / predicted_s,
                   scenario.batch_size / measured_s, throughput_text);
    ending =
        fmt::format("{} microbatches were timed. The outputs of {} more {} the unsplit chain's.\n",
                    verdict.timed_microbatches, checked_microbatches, match);
  }
  ending += original_line(verdict, style) + (verdict.answer ? answer_text(*verdict.answer) : "");
  if (scenario.is_of_stand_in()) {
    return fmt::format("{}\n\nOnly a stand-in has run. The model's speed is {}.\n{}",
                       style.bold(plan_heading(scenario, verdict.stages)),
                       describe_stand_in(scenario.profiles[0]), ending);
  }
  const bool lacks_context =
      std::ranges::count(verdict.measured.stages, "allocator", &StageFigures::device_source) > 0;
  return fmt::format(
      "{}\n\n{}\n{}{}", style.bold(plan_heading(scenario, verdict.stages)), table.render(style),
      lacks_context ? "* The driver does not tell a process's memory here, so this is what the "
                      "allocator reserved, plus the profile's context.\n"
                    : "",
      verdict_lines(verdict) + ending);
}

std::string verify_json(const Verdict& verdict) {
  Json places = Json::array();
  for (const Place& place : verdict.places) {
    places.push_back(
        {{"device", place.device}, {"threads", place.threads}, {"cpus", cpus_text(place.cpus)}});
    if (!place.host.empty()) places.back()["host"] = place.host;
  }
  Json json = both_figures_json(verdict);
  json.update({{"errors", errors_json(verdict)},
               {"places", places},
               {"microbatches", verdict.timed_microbatches},
               {"outputs_match", verdict.matches()},
               {"original_matches", verdict.original && verdict.original->obstacle.empty()
                                        ? Json(verdict.original->difference.empty())
                                        : Json()}});
  if (verdict.scenario.generation) {
    json.update({{"groups", verdict.scenario.groups},
                 {"prompt", verdict.prompts},
                 {"tokens", verdict.tokens}});
  }
  if (const auto& check = verdict.gradients) {
    const Step& step = verdict.scenario.problem.step.value();
    json.update({{"schedule", schedule_name(step.schedule)},
                 {"microbatches", step.microbatches},
                 {"batch_size", verdict.scenario.batch_size},
                 {"steps", verdict.timed_microbatches},
                 {"step_s", verdict.measured.step_s.value()},
                 {"gradients_match", verdict.matches()},
                 {"loss", check->loss},
                 {"unsplit_loss", check->unsplit_loss},
                 {"gradient_norm", check->norm},
                 {"gradient_error", check->most_error}});
  }
  if (!verdict.scenario.llama_hosts.empty())
    json["flags"] = llama_cpp_flags(verdict.scenario, verdict.stages);
  for (const Verdict& rival : verdict.rivals) {
    const auto of = main_times(verdict).back().of;
    Json own{{"partition", partition_text(rival.stages)},
             {"gain", of(rival.measured) / of(verdict.measured) - 1}};
    own.update(both_figures_json(rival));
    if (verdict.is_emitted && &rival == &verdict.rivals.back()) {
      json["layer_by_layer"] = own;
    } else {
      json["against"].push_back(own);
    }
  }
  if (verdict.answer) json["text"] = *verdict.answer;
  return json_text(verdict.scenario.is_of_stand_in() ? without_speeds(std::move(json)) : json);
}

}  // namespace shardprof
