#include "orchestrator/report/plan_view.hpp"

#include <cmath>
#include <fmt/format.h>
#include <ranges>

#include "orchestrator/plan/workloads/saved_plan.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

std::string place_cell(const Place& place) {
  const std::string host = place.host.empty() ? "" : place.host + ", ";
  if (place.device != "cpu") return host + place.device;
  return host + (place.cpus.size() == 1 ? "CPU " : "CPUs ") + cpus_text(place.cpus);
}

/// The last decides the throughput.
std::vector<Metric> main_times(const Verdict& verdict) {
  std::vector<Metric> times = verdict.pipeline->metrics();
  std::erase_if(times, [](const Metric& one) { return one.subject.empty(); });
  return times;
}

bool is_layer_by_layer(const Verdict& verdict, const Verdict& baseline) {
  return verdict.is_emitted && &baseline == &verdict.baselines.back();
}

std::string baseline_lines(const Verdict& verdict) {
  const Metric time = main_times(verdict).back();
  const auto gain = [&](const Figures& baseline, const Figures& own) {
    return format_error(baseline.at(time.key), own.at(time.key));
  };
  std::string text;
  for (const Verdict& baseline : verdict.baselines) {
    const std::string measured = format_seconds(baseline.measured.at(time.key));
    if (baseline.is_runtimes_own) {
      for (const Metric& one : main_times(verdict)) {
        text += fmt::format(
            "With {}'s own default, {} was {}: the plan gains {}, where {} was predicted.\n",
            baseline.pipeline->scenario.profiles[0].settings.runtime.text(), one.subject,
            format_seconds(baseline.measured.at(one.key)),
            format_error(baseline.measured.at(one.key), verdict.measured.at(one.key)),
            format_error(baseline.predicted.at(one.key), verdict.predicted.at(one.key)));
      }
      continue;
    }
    if (!is_layer_by_layer(verdict, baseline)) {
      text += fmt::format("With {}, {} was {}: the plan gains {}, where {} was predicted.\n",
                          partition_text(baseline.pipeline->plan.stages), time.subject, measured,
                          gain(baseline.measured, verdict.measured),
                          gain(baseline.predicted, verdict.predicted));
      continue;
    }
    const auto stage_gain = [&](std::size_t i) {
      return format_error(baseline.measured.at("stages")[i].at("time_s"),
                          verdict.measured.at("stages")[i].at("time_s"));
    };
    text += fmt::format(
        "Layer by layer, {} was {}: the emitted stages gain {}. Stage by stage they gain {}.\n",
        time.subject, measured, gain(baseline.measured, verdict.measured),
        join(std::views::iota(std::size_t{0}, verdict.places.size()), ", ", stage_gain));
  }
  return text;
}

/// These tell the interval, the scatter and the drift.
std::string certainty_lines(const Verdict& verdict) {
  std::string text = verdict.pipeline->describe_intervals(verdict.predicted);
  if (!text.empty()) text = "The prediction was " + text + ".\n";
  const std::vector<Metric> times = main_times(verdict);
  for (const Metric& time : times) {
    const Summary all = summarise(verdict.measured.at("samples").at(time.key));
    if (all.min == all.max) continue;
    text += fmt::format("During the run, {} was {} to {}, with a mean of {}.\n", time.subject,
                        format_seconds(all.min), format_seconds(all.max), format_seconds(all.mean));
  }
  if (verdict.after_drift.is_null()) return text;
  for (const Metric& time : times) {
    text += fmt::format(
        "Of the error in {}, {} is the machine's drift since the profile, and {} remains.\n",
        time.subject,
        format_error(verdict.predicted.at(time.key), verdict.after_drift.at(time.key)),
        format_error(verdict.after_drift.at(time.key), verdict.measured.at(time.key)));
  }
  return text;
}

Json errors_json(const Verdict& verdict) {
  Json errors;
  for (const Metric& time : main_times(verdict)) {
    const double predicted_s = verdict.predicted.at(time.key);
    const double measured_s = verdict.measured.at(time.key);
    const double after_s = verdict.after_drift.is_null()
                               ? std::nan("")
                               : verdict.after_drift.at(time.key).get<double>();
    errors[time.key] = {{"total", predicted_s / measured_s - 1},
                        {"drift", predicted_s / after_s - 1},
                        {"model", after_s / measured_s - 1}};
  }
  return errors;
}

/// Returns what the checks of the run have found.
Json checks_json(const Verdict& verdict) {
  const bool has_original = verdict.original && verdict.original->obstacle.empty();
  Json json{
      {"outputs_match", verdict.matches()},
      {"original_matches", has_original ? Json(verdict.original->difference.empty()) : Json()}};
  if (!verdict.prompts.empty())
    json.update({{"prompt", verdict.prompts}, {"tokens", verdict.tokens}});
  if (verdict.answer) json["text"] = *verdict.answer;
  if (const auto& check = verdict.gradients) {
    json.update({{"loss", check->loss},
                 {"unsplit_loss", check->unsplit_loss},
                 {"gradient_norm", check->norm},
                 {"gradient_error", check->most_error}});
  }
  return json;
}

/// It is empty for layers that were given as files.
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

/// Adds a line for each metric that both have. Only the first line starts with `cells`.
void add_comparisons(Table& table, std::vector<std::string> cells,
                     const std::vector<Metric>& metrics, const Figures& predicted,
                     const Figures& measured) {
  for (const Metric& metric : metrics) {
    if (!predicted.contains(metric.key) || !measured.contains(metric.key)) continue;
    const double expected = predicted[metric.key];
    const double found = measured[metric.key];
    cells.resize(3);
    cells.insert(cells.end(), {metric.name, metric.format(expected), metric.format(found),
                               format_error(expected, found)});
    table.add(std::exchange(cells, {}));
  }
}

std::string comparisons_table(const Verdict& verdict, const Style& style) {
  const Pipeline& pipeline = *verdict.pipeline;
  Table table({{"stage", Look::number},
               {"layers", Look::number},
               {"on"},
               {""},
               {"predicted", Look::number},
               {"measured", Look::number},
               {"error", Look::number}});
  std::string footnote;
  for (std::size_t i = 0; i < verdict.places.size(); ++i) {
    const Figures& predicted = verdict.predicted.at("stages")[i];
    const Figures& measured = verdict.measured.at("stages")[i];
    const bool lacks_context = measured.value("device_bytes_from", "") == "allocator";
    if (lacks_context) {
      footnote =
          "* The driver does not tell a process's memory here, so this is what the allocator "
          "reserved, plus the profile's context.\n";
    }
    std::vector<Metric> metrics = pipeline.stage_metrics(predicted);
    metrics.insert(
        metrics.end(),
        {{"weights_bytes", "weights", format_bytes},
         {"compute_buffer_bytes", "compute buffer", format_bytes},
         {"peak_rss_bytes", "peak RSS", format_bytes},
         {"peak_device_bytes", lacks_context ? "device memory*" : "device memory", format_bytes}});
    add_comparisons(table,
                    {std::to_string(i + 1), layers_cell(pipeline.plan.stages[i].layers),
                     place_cell(verdict.places[i])},
                    metrics, predicted, measured);
  }
  add_comparisons(table, {"all"}, pipeline.metrics(), verdict.predicted, verdict.measured);
  return table.render(style) + "\n" + footnote;
}

}  // namespace

std::string plan_table(const Pipeline& pipeline, const Style& style) {
  const Scenario& scenario = pipeline.scenario;
  std::string text = style.bold(pipeline.heading()) + "\n\n" + pipeline.tables(style) + "\n";
  const auto add = [&](const SummaryLines& lines) {
    for (const SummaryLine& line : lines) {
      if (!line.title.empty()) text += fmt::format("{:<12}{}\n", line.title, line.text);
    }
  };
  if (scenario.is_of_stand_in()) {
    add({{"Speed", describe_stand_in(scenario.profiles[0])}});
    add(pipeline.room());
    return text;
  }
  for (const SummaryLines& lines : {pipeline.speed(), pipeline.room(), pipeline.gain()}) add(lines);
  if (pipeline.plan.bound_s) add({{"Search", pipeline.describe_gap()}});
  return text;
}

std::string verify_table(const Verdict& verdict, const Style& style) {
  const Pipeline& pipeline = *verdict.pipeline;
  const std::string match = verdict.difference.empty() ? "match" : style.red("do not match");
  const std::string figures =
      pipeline.scenario.is_of_stand_in()
          ? "Only a stand-in has run. The model's speed is " +
                describe_stand_in(pipeline.scenario.profiles[0]) + ".\n"
          : comparisons_table(verdict, style) + certainty_lines(verdict) + baseline_lines(verdict);
  return style.bold(pipeline.heading()) + "\n\n" + figures +
         pipeline.outcome(verdict.timed, verdict.measured, checks_json(verdict), match).text +
         original_line(verdict, style) + (verdict.answer ? answer_text(*verdict.answer) : "");
}

std::string server_table(const ServerVerdict& verdict, const Style& style) {
  const bool is_pytorch = verdict.times_of == "pytorch";
  Table table({{""},
               {is_pytorch ? "in PyTorch" : "predicted", Look::number},
               {"measured", Look::number},
               {is_pytorch ? "difference" : "error", Look::number}});
  const std::vector<Metric> metrics{{"ttft_p50_s", "first token, median"},
                                    {"ttft_p99_s", "first token, 99th percentile"},
                                    {"tpot_p50_s", "per token, median"},
                                    {"tpot_p99_s", "per token, 99th percentile"},
                                    {"saturated_requests_per_s", "highest rate",
                                     [](double rate) { return rate_text(rate, "requests"); }}};
  for (const Metric& metric : metrics) {
    const double predicted = verdict.predicted.at(metric.key);
    const double measured = verdict.measured.at(metric.key);
    table.add({metric.name, metric.format(predicted), metric.format(measured),
               format_error(predicted, measured)});
  }
  return fmt::format(
      "{}\n\n{}\nThe server has answered {} at {}. The same arrivals were simulated.\n{}",
      style.bold(verdict.heading), table.render(style), counted(verdict.count, "request"),
      rate_text(verdict.rate, "requests"),
      is_pytorch ? "The plan has PyTorch's times. --calibrate FILE finds the server's own, for "
                   "later plans.\n"
                 : "");
}

std::string server_json(const ServerVerdict& verdict) {
  Json errors = Json::object();
  for (const auto& [key, measured] : verdict.measured.items())
    errors[key] = verdict.predicted.at(key).get<double>() / measured.get<double>() - 1;
  return json_text({{"predicted", verdict.predicted},
                    {"measured", verdict.measured},
                    {"errors", errors},
                    {"server", verdict.server},
                    {"times_of", verdict.times_of},
                    {"request_rate", verdict.rate},
                    {"requests", verdict.count}});
}

std::string verify_json(const Verdict& verdict) {
  Json places = Json::array();
  for (const Place& place : verdict.places) {
    places.push_back(
        {{"device", place.device}, {"threads", place.threads}, {"cpus", cpus_text(place.cpus)}});
    if (!place.host.empty()) places.back()["host"] = place.host;
  }
  Json json{{"predicted", verdict.predicted},
            {"measured", verdict.measured},
            {"errors", errors_json(verdict)},
            {"places", places},
            {"microbatches", verdict.timed}};
  const Json checks = checks_json(verdict);
  json.update(checks);
  json.update(verdict.pipeline->outcome(verdict.timed, verdict.measured, checks, "").values);
  for (const Verdict& baseline : verdict.baselines) {
    const std::string key = main_times(verdict).back().key;
    const Json own{
        {"partition", partition_text(baseline.pipeline->plan.stages)},
        {"gain",
         baseline.measured.at(key).get<double>() / verdict.measured.at(key).get<double>() - 1},
        {"predicted", baseline.predicted},
        {"measured", baseline.measured}};
    if (is_layer_by_layer(verdict, baseline)) {
      json["layer_by_layer"] = own;
    } else if (baseline.is_runtimes_own) {
      json["baseline"] = own;
      json["baseline"].update(
          baseline.pipeline->outcome(baseline.timed, baseline.measured, checks, "").values);
    } else {
      json["against"].push_back(own);
    }
  }
  if (verdict.pipeline->scenario.is_of_stand_in()) json = without_speeds(std::move(json));
  return json_text(json);
}

}  // namespace shardprof
