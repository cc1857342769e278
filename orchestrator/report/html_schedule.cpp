#include "orchestrator/report/html_schedule.hpp"

#include <fmt/format.h>

#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"

namespace shardprof::html {

Markup schedule_plot(const DrawnStep& drawn) {
  constexpr std::size_t most_with_tips = 4000;
  constexpr std::array looks{"first", "third", "fourth", "second"};  // by kind
  constexpr std::array names{"forward", "backward", "gradients added up", "optimiser"};
  const int hosts = drawn.step.shape(drawn.stages.size()).hosts;
  const auto number = [](double y) { return fmt::format("{:.0f}", -y); };
  Plot plot("Schedule", {0, drawn.step_s, format_seconds}, {-hosts - 0.5, -0.5, number, true},
            std::min(48.0 + 28 * hosts, 600.0));
  const std::vector<Stretch> all = stretches_of(drawn.step, drawn.stages);
  for (const auto& [stage, kind, microbatch, start_s, end_s] : all) {
    const auto index = static_cast<std::size_t>(kind);
    const bool is_pass = kind == Stretch::Kind::forward || kind == Stretch::Kind::backward;
    const std::string tip = fmt::format("stage {}, {}{}: {}", stage + 1, names[index],
                                        is_pass ? fmt::format(" {}", microbatch + 1) : "",
                                        format_seconds(end_s - start_s));
    const double y = -1 - static_cast<double>(stage % hosts);
    plot.box({start_s, y - 0.4}, {end_s, y + 0.4}, looks[index],
             all.size() <= most_with_tips ? tip : "");
  }
  std::vector<std::pair<const char*, const char*>> entries;
  entries.reserve(looks.size());
  for (std::size_t i = 0; i < looks.size(); ++i) entries.emplace_back(looks[i], names[i]);
  return legend(entries) + plot.svg();
}

}  // namespace shardprof::html
