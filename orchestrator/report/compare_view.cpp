#include "orchestrator/report/compare_view.hpp"

#include <fmt/ranges.h>

#include "orchestrator/io/json.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

std::string verdict(const Change& change, const char* more, const char* less) {
  if (!change.is_real) return "";
  return change.after > change.before ? more : less;
}

std::string time_verdict(const Change& change) { return verdict(change, "slower", "faster"); }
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
               {"", Look::text, Table::unless_empty}});
  const auto add = [&](const std::string& layer, const std::string& name, const Change& time,
                       const Change& memory) {
    table.add({layer, name, format_seconds(time.before), format_seconds(time.after),
               format_error(time.after, time.before), fmt::format("{:.0f}%", 100 * time.noise),
               time_verdict(time), format_bytes(memory.before), format_bytes(memory.after),
               format_error(memory.after, memory.before), memory_verdict(memory)});
  };
  for (const auto& [layer, name, time, memory] : comparison.layers) {
    add(std::to_string(layer), name, time, memory);
  }
  add("", "total", comparison.total_time_s, comparison.total_memory_bytes);
  return table.render(style);
}

std::string notes(const Comparison& comparison) {
  constexpr double least_shown = 0.01;
  const auto changed = std::ranges::count_if(comparison.layers, [](const LayerChange& layer) {
    return layer.time_s.is_real || layer.memory_bytes.is_real;
  });
  std::string text = fmt::format("{} of {} changed beyond the noise.\n", changed,
                                 counted(std::ssize(comparison.layers), "layer"));
  if (std::abs(comparison.drift) >= least_shown) {
    text += fmt::format(
        "Many layers moved by {:+.0f}% together, which may be the machine's doing, so each "
        "is judged apart from that.\n",
        100 * comparison.drift);
  }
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

Json changes_json(Json entry, const Change& time, const Change& memory) {
  entry["time_s"] = change_json(time, time_verdict(time));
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
                     changes_table(comparison, style), notes(comparison),
                     comparison.differences.empty() ? "" : "\n",
                     differences.render_unless_empty(style));
}

std::string compare_json(const Comparison& comparison) {
  Json layers = Json::array();
  for (const auto& [layer, name, time, memory] : comparison.layers) {
    layers.push_back(changes_json({{"layer", layer}, {"name", name}}, time, memory));
  }
  Json differences = Json::array();
  for (const auto& [what, first, second] : comparison.differences) {
    differences.push_back({{"key", what}, {"before", first}, {"after", second}});
  }
  return json_text({{"layers", layers},
                    {"total", changes_json(Json::object(), comparison.total_time_s,
                                           comparison.total_memory_bytes)},
                    {"drift", comparison.drift},
                    {"only_before", comparison.only_before},
                    {"only_after", comparison.only_after},
                    {"differences", differences}});
}

}  // namespace shardprof
