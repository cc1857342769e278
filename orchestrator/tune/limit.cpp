#include "orchestrator/tune/limit.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/workloads/choose.hpp"

namespace shardprof {
namespace {

/// A token looks up one row of the embedding, and reads only the experts that it has chosen.
double bytes_read_for_token(const Results& profile) {
  double bytes = 0;
  for (const auto& [range, row] : profile.layer_rows) {
    if (range.first > 1) bytes += static_cast<double>(row.weights_bytes.value_or(0));
    if (!row.experts) continue;
    const double used =
        static_cast<double>(row.experts->used) / static_cast<double>(row.experts->count);
    bytes -= (1 - used) * static_cast<double>(row.experts->bytes());
  }
  return bytes;
}

/// Rounds up to two digits.
double round_size(double bytes) {
  const double unit = std::pow(10, std::floor(std::log10(std::max(bytes, 1e7))) - 1);
  return std::ceil(bytes / unit) * unit;
}

double tpot_s_with_more(const Pipeline& pipeline, const Json& plan, const std::string& device,
                        double bytes, Console& console) {
  PlanRequest request = pipeline.request;
  request.asks_llama_cpp = false;
  request.generation.context = plan.at("context");
  Resources& resources =
      std::ranges::find(request.saved_hosts, device, &ClusterType::name)->resources;
  resources.memory_bytes = resources.detected_bytes = resources.memory_bytes.value() + bytes;
  const std::unique_ptr<Pipeline> roomier = open_pipeline(request, console);
  roomier->search();
  return roomier->cost({}).latency_s;
}

/// It is empty if no device would make a token much quicker with the CPU's weights.
std::string describe_spill(const Pipeline& pipeline, const Json& plan, Console& console) {
  const Json& cpu = plan.at("stages").front();
  const bool has_blocks = cpu.at("layer_end") > 1;
  if (!has_blocks && cpu.at("expert_bytes") == 0) return "";
  const Row& embedding = *pipeline.scenario.profiles[0].layer_row(1);
  double bytes = cpu.at("weights_bytes").get<double>() + cpu.at("kv_cache_bytes").get<double>() -
                 static_cast<double>(embedding.weights_bytes.value_or(0));
  // A device that has no stage yet needs a buffer too, and a copy of a head that is tied.
  if (plan.at("stages").size() == 1) {
    bytes += cpu.at("compute_buffer_bytes").get<double>();
    for (const auto& [name, shared] : embedding.shared_weights)
      bytes += static_cast<double>(shared);
  }
  bytes = round_size(bytes);
  constexpr double least_gain = 0.05;
  std::pair<double, std::string> best{plan.at("tpot_s").get<double>() * (1 - least_gain), ""};
  for (const ClusterType& type : std::span(pipeline.request.saved_hosts).subspan(1))
    best = std::min(best, {tpot_s_with_more(pipeline, plan, type.name, bytes, console), type.name});
  if (best.second.empty()) return "";
  return fmt::format("{} are read from main memory; {} more on {} would give {}",
                     has_blocks ? "blocks" : "experts", format_bytes(bytes), best.second,
                     token_rate_text(1 / best.first));
}

}  // namespace

std::string describe_limit(const Pipeline& pipeline, const Json& plan, Console& console) {
  if (std::string spill = describe_spill(pipeline, plan, console); !spill.empty()) return spill;
  const Json& stages = plan.at("stages");
  const double tpot_s = plan.at("tpot_s");
  const Json& busiest = *std::ranges::max_element(
      stages, {}, [](const Json& stage) { return stage.at("compute_s").get<double>(); });
  const std::string host = busiest.at("host");
  const bool has_all = busiest.at("layer_start") <= 2 && &busiest == &stages.back() &&
                       (stages.size() == 1 || stages.front().at("expert_bytes") == 0);
  if (has_all) {
    const double bytes = bytes_read_for_token(pipeline.scenario.profiles[0]);
    return fmt::format("for each token, {} reads {} of weights{}, at {}/s", host,
                       format_bytes(bytes), host == "cpu" ? " from main memory" : "",
                       format_bytes(bytes / tpot_s));
  }
  double compute_s = 0;
  for (const Json& stage : stages) compute_s += stage.at("compute_s").get<double>();
  return fmt::format("{} takes {:.0f}% of a token's time, and transfers take {:.0f}%", host,
                     100 * busiest.at("compute_s").get<double>() / tpot_s,
                     100 * std::max(1 - compute_s / tpot_s, 0.0));
}

}  // namespace shardprof
