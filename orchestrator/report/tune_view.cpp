#include "orchestrator/report/tune_view.hpp"

#include <fmt/format.h>

#include "orchestrator/report/html_report.hpp"
#include "orchestrator/report/plan_view.hpp"

namespace shardprof {
namespace {

double prompt_tokens_of(const Json& plan) {
  return plan.at("prompt").get<double>() * plan.at("users").get<double>();
}

std::string gain_cell(const TunedFile& tuned) {
  const Json& baseline = tuned.plan.at("baseline");
  if (baseline.at("is_the_plan")) return "same";
  if (const auto gain = tuned.gain()) return fmt::format("{:+.0f}%", 100 * *gain);
  return baseline.at("fits") == false ? "it does not fit" : "unknown";
}

/// Returns the cell for so many tokens in that time, and the cell for its interval.
std::vector<std::string> speed_cells(double tokens, const Json& seconds, const Json& interval) {
  const auto speed = [&](const Json& own) {
    const double value = tokens / own.get<double>();
    return fmt::format("{:.{}f}", value, value < 1 ? 2 : value < 100 ? 1 : 0);
  };
  return {speed(seconds),
          interval.is_null() ? "" : fmt::format("({}-{})", speed(interval[1]), speed(interval[0]))};
}

/// A file goes by its quantisation, unless another has the same.
std::string label_of(const TunedFile& tuned, const Tuning& tuning) {
  const std::string own = tuned.quantisation();
  return !own.empty() && std::ranges::count(tuning.files, own, &TunedFile::quantisation) == 1
             ? own
             : tuned.file.name();
}

std::string files_table(const Tuning& tuning, const Style& style) {
  Table table({{""},
               {"file"},
               {"size", Look::number},
               {"bits", Look::number},
               {"fits"},
               {"prompt/s", Look::number},
               {"", Look::text, Table::unless_empty},
               {"tokens/s", Look::number},
               {"", Look::text, Table::unless_empty},
               {"longest context", Look::number},
               {"gain over default", Look::number}});
  for (const TunedFile& tuned : tuning.files) {
    const bool is_best = &tuned == &tuning.files[tuning.recommended];
    std::vector<std::string> cells{
        is_best ? "*" : "", printable(label_of(tuned, tuning)),
        format_bytes(static_cast<double>(tuned.file.bytes())),
        tuned.header ? fmt::format("{:.2f}", tuned.header->bits_per_weight()) : "",
        tuned.pipeline     ? "yes"
        : tuned.has_failed ? "error"
                           : "no"};
    const Json& plan = tuned.plan;
    if (tuned.pipeline) {
      for (const auto& pair :
           {speed_cells(prompt_tokens_of(plan), plan.at("ttft_s"), plan.at("ttft_interval_s")),
            speed_cells(1, plan.at("tpot_s"), plan.at("tpot_interval_s"))})
        cells.insert(cells.end(), pair.begin(), pair.end());
    }
    constexpr std::size_t before_context = 9;
    cells.resize(before_context);
    cells.push_back(tuned.longest_context > 0 ? std::to_string(tuned.longest_context) : "");
    cells.push_back(tuned.pipeline ? gain_cell(tuned) : "");
    table.add(std::move(cells));
  }
  return table.render(style);
}

std::string recommendation(const Tuning& tuning, const Style& style) {
  const TunedFile& best = tuning.files[tuning.recommended];
  const Json& plan = best.plan;
  const auto line = [](const char* title, const std::string& text) {
    return fmt::format("{:<12}{}\n", title, printable(text));
  };
  const int users = plan.at("users");
  std::string text =
      fmt::format(
          "The speeds are for a prompt of {} and an answer of {}{}. Nine runs in ten should lie "
          "within the brackets.\n\n",
          plan.at("prompt").get<int>(), plan.at("gen").get<int>(),
          users > 1 ? fmt::format(", for each of {} users", users) : "") +
      line("Take", best.file.name() + ": " + tuning.rule) +
      line("Context", counted(plan.at("context"), "token") + (users > 1 ? " for each user" : "")) +
      line("Limit", tuning.limit);
  if (const auto& projector = best.file.projector) {
    text += line("Projector",
                 fmt::format("{} takes {}, which is counted; --no-mmproj leaves it out",
                             projector->name, format_bytes(static_cast<double>(projector->bytes))));
  }
  return text + line("Quality", "shardprof does not judge how good a file's answers are") + "\n" +
         style.bold(printable(best.command())) + "\n";
}

Json file_json(const TunedFile& tuned) {
  const auto of_plan = [&](const char* key) {
    return tuned.pipeline ? tuned.plan.at(key) : Json();
  };
  Json json{{"name", tuned.file.name()},
            {"quantisation", tuned.quantisation()},
            {"file_bytes", tuned.file.bytes()},
            {"weights_bytes", tuned.header ? Json(tuned.header->weights_bytes) : Json()},
            {"bits_per_weight", tuned.header ? Json(tuned.header->bits_per_weight()) : Json()},
            {"path", tuned.file.held() ? Json(tuned.file.held()->string()) : Json()},
            {"projector", tuned.file.projector ? Json(tuned.file.projector->name) : Json()},
            {"fits", tuned.has_failed ? Json() : Json(tuned.pipeline != nullptr)},
            {"obstacle", tuned.pipeline ? Json() : Json(tuned.obstacle)},
            {"flags", tuned.pipeline ? Json(tuned.flags) : Json()},
            {"command", tuned.pipeline ? Json(tuned.command()) : Json()},
            {"max_context", tuned.longest_context},
            {"gain", tuned.gain() ? Json(tuned.gain().value()) : Json()}};
  for (const char* key :
       {"prompt", "gen", "users", "context", "ttft_s", "ttft_interval_s", "tpot_s",
        "tpot_interval_s", "tokens_per_s", "baseline", "stages", "results"})
    json[key] = of_plan(key);
  return json;
}

}  // namespace

std::string tune_table(const Tuning& tuning, const Style& style) {
  const std::string answer = tuning.device_map
                                 ? plan_table(*tuning.device_map, style) + "\n" +
                                       tuning.device_map->for_consumer("device-map").text
                                 : files_table(tuning, style) + recommendation(tuning, style);
  return answer + (tuning.verdict ? "\n" + verify_table(*tuning.verdict, style) : "");
}

std::string tune_page(const Tuning& tuning, const std::vector<std::string>& warnings) {
  html::PlanNotes notes{.verification = tuning.verdict ? verify_table(*tuning.verdict, {}) : ""};
  if (tuning.device_map) {
    notes.command = tuning.device_map->for_consumer("device-map").text;
    notes.purpose = "Give transformers or accelerate this device map.";
    return html::plan_page(*tuning.device_map, notes, warnings);
  }
  const TunedFile& best = tuning.files[tuning.recommended];
  notes.command = best.command();
  notes.purpose = "Take " + best.file.name() + ": " + tuning.rule + ".";
  notes.limit = "Limit: " + tuning.limit + ".";
  notes.choice = files_table(tuning, {});
  return html::plan_page(*best.pipeline, notes, warnings);
}

std::string tune_json(const Tuning& tuning) {
  Json json;
  if (tuning.device_map) {
    json = Json::parse(plan_json(*tuning.device_map));
  } else {
    for (const TunedFile& tuned : tuning.files) json["files"].push_back(file_json(tuned));
    json.update(
        {{"recommended", tuning.recommended}, {"rule", tuning.rule}, {"limit", tuning.limit}});
  }
  json["verification"] = tuning.verdict ? Json::parse(verify_json(*tuning.verdict)) : Json();
  return json_text(json);
}

}  // namespace shardprof
