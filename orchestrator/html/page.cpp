#include "orchestrator/html/page.hpp"

#include "common/text.hpp"
#include "orchestrator/html/sections.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::html {
namespace {

constexpr const char* head = R"(<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2028; --soft: #5c6672;
  --rule: #e2e5ea; --band: #1b20280d; --first: #3472c9; --second: #e59b34; --third: #2c9c83; }
@media (prefers-color-scheme: dark) {
  :root { --page: #12151a; --card: #1b2027; --ink: #e5e9ef; --soft: #9ba6b4; --rule: #303844;
    --band: #e5e9ef10; --first: #5c9af0; --second: #e0a34d; --third: #45b99e; }
}
body { background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif;
  max-width: 1080px; margin: 0 auto; padding: 20px; overflow-wrap: anywhere; }
h1 { font-size: 20px; margin: 0 0 14px; }
h2 { font-size: 16px; margin: 0 0 4px; }
h3 { font-size: 13px; margin: 10px 0 0; }
p { color: var(--soft); margin: 0 0 6px; }
section, .tiles div { background: var(--card); border: 1px solid var(--rule); border-radius: 8px; }
section { padding: 14px 18px; margin: 12px 0; }
.tiles { display: flex; flex-wrap: wrap; gap: 12px; }
.tiles div { flex: 1 1 150px; padding: 10px 18px; color: var(--soft); }
.tiles b { display: block; color: var(--ink); font-size: 20px; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; min-width: 640px; margin-top: 8px; }
th, td { text-align: left; padding: 3px 10px; border-top: 1px solid var(--rule); }
th { color: var(--soft); font-weight: 600; border-top: 0; white-space: nowrap; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
summary { cursor: pointer; color: var(--soft); }
.plot { display: block; width: 100%; min-width: 720px; }
.share { width: 120px; height: 10px; }
text { fill: var(--soft); font-size: 12px; }
.first { --mark: var(--first); } .second { --mark: var(--second); } .third { --mark: var(--third); }
rect, circle { fill: var(--mark); }
rect.band { fill: var(--band); } rect.clear { fill: transparent; }
rect:not(:has(title)), path, polyline, text { pointer-events: none; }
polyline { fill: none; stroke: var(--mark); stroke-width: 1.5; stroke-linejoin: round; }
.guide { --mark: var(--soft); stroke-dasharray: 5 4; stroke-width: 1; }
.grid { stroke: var(--rule); }
.whisker { stroke: var(--ink); fill: none; } .faint { stroke-opacity: .3; stroke-width: .7; }
.legend { color: var(--soft); } .legend span { margin-right: 16px; }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 6px; background: var(--mark); }
</style>
)";

Markup tiles(const Results& results) {
  if (results.layer_rows.empty()) return {};
  const LayerSum sum = sum_layers(results, {1, results.layers});
  const auto slowest = std::ranges::max_element(
      results.layer_rows, {}, [](const auto& entry) { return entry.second.in_stage_s(); });
  const auto tile = [](const std::string& figure, const std::string& meaning) {
    return element("div", element("b", figure) + meaning);
  };
  const std::string layers = counted(sum.layers, "layer");
  return element(
      "div",
      tile(format_seconds(sum.stage_s), "a batch, summed over " + layers) +
          tile(format_bytes(static_cast<double>(sum.memory_bytes)), "memory of " + layers) +
          tile(format_seconds(slowest->second.in_stage_s()),
               "the slowest, " + to_string(slowest->first)),
      {{"class", "tiles"}});
}

Markup notes(const Results& results) {
  Markup markup;
  for (const std::string& line : split(results_notes(results, {}), '\n')) {
    if (!line.empty()) markup += element("p", line);
  }
  return section("Notes", "", markup);
}

}  // namespace

std::string report_page(const Results& results, const DrawnPlan& plan) {
  const std::string heading = results_heading(results);
  const Markup body = element("h1", heading) + tiles(results) + time_section(results, plan) +
                      plan_section(plan) + memory_section(results, plan) +
                      cuts_section(results, plan) + ranges_section(results) +
                      operators_section(results) + timeline_section(results.timeline) +
                      notes(results) + system_section(results) + layers_section(results);
  const Markup page =
      element("head", Markup::trusted(head) + element("title", heading)) + element("body", body);
  return "<!doctype html>\n" + element("html", page, {{"lang", "en"}}).source() + "\n";
}

}  // namespace shardprof::html
