#include "orchestrator/report/gate.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardprof {
namespace {

std::vector<std::string> find_regressions(const Comparison& comparison, const Gate& gate) {
  std::vector<std::string> found;
  const auto check = [&](const std::string& figure, const std::string& what, const Change& change) {
    if (!change.is_real || change.share() <= gate.limit) return;
    found.push_back(fmt::format(
        "the {} of {} ({})", figure, what,
        change.before > 0 ? fmt::format("{:+.0f}%", 100 * change.share()) : "from nothing"));
  };
  const auto check_time = [&](const std::string& what, Change time) {
    time.after *= time.correction;
    if (comparison.ignores_drift) time.after /= 1 + comparison.drift;
    check("time", what, time);
  };
  check_time("the total", comparison.total_time_s);
  check("memory", "the total", comparison.total_memory_bytes);
  for (const auto& [workload, time] : comparison.points)
    check_time("the " + to_string(workload), time);
  const double small_s = std::min(gate.small_s, gate.small_share * comparison.total_time_s.after);
  double prefill_s = 0;
  for (const LayerChange& layer : comparison.layers)
    prefill_s += layer.prefill_s.value_or(Change{}).after;
  const double small_prefill_s = std::min(gate.small_s, gate.small_share * prefill_s);
  for (const LayerChange& layer : comparison.layers) {
    const std::string what = fmt::format("layer {}", layer.layer);
    if (layer.time_s.after >= small_s) check_time(what, layer.time_s);
    if (layer.prefill_s && layer.prefill_s->after >= small_prefill_s)
      check_time(what + "'s prefill", *layer.prefill_s);
    check("memory", what, layer.memory_bytes);
    for (const auto& [key, change] : layer.other_memory) check(key, what, change);
  }
  for (const OtherChange& other : comparison.others) {
    if (!other.is_time()) check(other.key, other.subject, other.change);
    if (other.is_time() && other.change.after >= small_s) check_time(other.subject, other.change);
  }
  return found;
}

}  // namespace

void refuse_regressions(const Comparison& comparison, const Gate& gate, const std::string& before,
                        const std::string& after, Console& console) {
  constexpr std::size_t most_named = 5;
  // A layer that now fails must not pass the gate.
  if (comparison.has_same_layers && !comparison.only_before.empty()) {
    throw Error(fmt::format("{} lacks layer {}, which {} has", after,
                            comparison.only_before.front(), before));
  }
  if (!comparison.keys_only_before.empty()) {
    throw Error(fmt::format("{} lacks {}, which {} has; profile both with the same flags", after,
                            fmt::join(comparison.keys_only_before, ", "), before));
  }
  std::vector<std::string> found = find_regressions(comparison, gate);
  if (found.empty() && comparison.total_time_s.noise > gate.limit) {
    console.warning(
        fmt::format("these runs are so noisy that the total could grow by {:.0f}% and pass; "
                    "profile on a quieter machine, or with more samples",
                    100 * comparison.total_time_s.noise));
  }
  if (found.empty()) return;
  if (const std::size_t count = found.size(); count > most_named) {
    found.resize(most_named);
    found.push_back(fmt::format("and {} more", count - most_named));
  }
  const Change& total = comparison.total_time_s;
  const bool may_be_drift = !comparison.ignores_drift && total.is_real &&
                            total.share() > gate.limit &&
                            (1 + total.share()) / (1 + comparison.drift) - 1 <= gate.limit;
  throw Error(
      fmt::format("grown by over {:g}%: {}{}", 100 * gate.limit, join(found, ", "),
                  may_be_drift ? "; if the machine was only slower, add --ignore-drift" : ""));
}

}  // namespace shardprof
