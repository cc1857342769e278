#include "orchestrator/report/generation_view.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/workloads/serving.hpp"
#include "orchestrator/report/results_view.hpp"

namespace shardprof {
namespace {

std::string prompts_table(const Results& results, const ModelCurves& model, const Style& style) {
  Table table({{"prompt", Look::number},
               {"prefill", Look::number},
               {"tokens/s", Look::number},
               {"peak", Look::number}});
  std::set<std::int64_t> lengths;
  for (const Workload& workload : results.workloads()) {
    if (workload.kind == Workload::Kind::prefill) lengths.insert(workload.tokens);
  }
  for (const std::int64_t length : lengths) {
    const double seconds = model.time_s(Workload::prefill(length));
    table.add({std::to_string(length), format_seconds(seconds),
               fmt::format("{:.0f}", static_cast<double>(length) / seconds),
               format_bytes(model.peak_bytes(Workload::prefill(length)))});
  }
  return table.render(style);
}

std::string contexts_table(const Results& results, const ModelCurves& model, const Style& style) {
  const Generation& generation = results.generation.value();
  std::set<std::int64_t> batches;
  std::set<std::int64_t> contexts{std::max<std::int64_t>(generation.positions, generation.context)};
  for (const Workload& workload : results.workloads()) {
    if (workload.kind != Workload::Kind::decode) continue;
    batches.insert(workload.batch);
    contexts.insert(workload.context);
  }
  std::vector<Table::Column> columns{{"context", Look::number}};
  for (const std::int64_t batch : batches)
    columns.push_back({fmt::format("decode of {}", batch), Look::number});
  columns.insert(columns.end(), {{"cache/user", Look::number},
                                 {"memory of " + std::to_string(generation.users), Look::number},
                                 {"limit", Look::number, Table::unless_empty}});
  Table table(columns);
  bool has_beyond = false;
  for (const std::int64_t context : contexts) {
    std::vector<std::string> cells{(context > longest_measured_context(results, 1) ? "~" : "") +
                                   std::to_string(context)};
    for (const std::int64_t batch : batches) {
      const bool is_beyond = context > longest_measured_context(results, batch);
      has_beyond = has_beyond || is_beyond;
      cells.push_back((is_beyond ? "~" : "") +
                      format_seconds(model.time_s(Workload::decode(batch, context))));
    }
    cells.insert(cells.end(),
                 {format_bytes(model.cache_bytes(1, context)),
                  format_bytes(model_bytes(results, generation.users, static_cast<int>(context))),
                  host_bytes(results) ? format_bytes(*host_bytes(results)) : ""});
    table.add(std::move(cells));
  }
  return table.render(style) + (has_beyond ? beyond_note : "");
}

}  // namespace

double model_bytes(const Results& results, int users, int context) {
  Generation generation = with_context(results.generation.value(), context);
  generation.users = users;
  const Problem problem = problem_on_one_host(results);
  return model_of(Serving(problem, generation, 1).step(), {.layers = {1, results.layers}}).bytes();
}

std::optional<double> host_bytes(const Results& results) {
  return (results.is_accelerated() ? results.system.accelerator_memory_bytes
                                   : results.system.memory_bytes)
      .quantity();
}

std::string generation_layers_table(const Results& results, const Style& style) {
  constexpr int bar_width = 10;
  const Generation& generation = results.generation.value();
  const Workload prefill = Workload::prefill(generation.prompt);
  std::vector<Curves> layers;
  double longest_prefill_s = 0;
  double longest_decode_s = 0;
  for (const auto& [range, row] : results.layer_rows) {
    longest_prefill_s = std::max(longest_prefill_s,
                                 layers.emplace_back(Curves::of(row, results)).at(prefill).time_s);
    longest_decode_s = std::max(longest_decode_s, row.in_stage_s());
  }
  const auto bar = [&](double seconds, double longest_s) {
    return style.bar(longest_s > 0 ? seconds / longest_s : 0, bar_width);
  };
  Table table({{"layer", Look::number},
               {"name"},
               {"same as", Look::number, Table::unless_empty},
               {"prefill", Look::number},
               {"", Look::bar},
               {"decode", Look::number},
               {"+/-", Look::number, Table::unless_empty},
               {"", Look::bar},
               {"memory", Look::number},
               {"cache/token", Look::number},
               {"window", Look::number, Table::unless_empty},
               {"peak", Look::number}});
  double token_bytes = 0;
  auto curves = layers.begin();
  for (const auto& [range, row] : results.layer_rows) {
    const PassCost prompt = (curves++)->at(prefill);
    const auto cache_bytes = static_cast<double>(row.kv_bytes_per_token.value_or(0));
    token_bytes += cache_bytes;
    table.add({std::to_string(range.first), row.label(), same_as_cell(row),
               format_seconds(prompt.time_s), bar(prompt.time_s, longest_prefill_s),
               (row.is_finished() ? "" : "*") + format_seconds(row.in_stage_s()), margin_cell(row),
               bar(row.in_stage_s(), longest_decode_s), format_bytes(row.memory_mb * 1e6),
               cache_bytes > 0 ? format_bytes(cache_bytes) : "-",
               row.kv_window ? std::to_string(*row.kv_window) : "",
               format_bytes(prompt.peak_bytes)});
  }
  const ModelCurves model(results);
  const LayerSum total = sum_layers(results, {1, results.layers});
  table.add(
      {"", total.layers == results.layers ? "total" : fmt::format("total of {}", total.layers), "",
       total_time_cell(results, model.time_s(prefill)), "", total_time_cell(results, total.stage_s),
       "", "", format_bytes(static_cast<double>(total.memory_bytes)), format_bytes(token_bytes)});
  return table.render(style) + fmt::format(
                                   "Prefill and its peak are of a prompt of {}. Decode is one "
                                   "user's token at a context of {}.\n",
                                   generation.prompt, generation.typical_context());
}

std::string generation_curves_tables(const Results& results, const Style& style) {
  const ModelCurves model(results);
  return prompts_table(results, model, style) + "\n" + contexts_table(results, model, style);
}

std::string attention_note(const Results& results) {
  if (!missing_layers(results).empty()) return "";
  const Generation& generation = results.generation.value();
  const auto speed = [&](bool flash_attention) {
    const ModelCurves model(with_attention(results, flash_attention));
    return fmt::format("{} and a token {}",
                       format_seconds(model.time_s(Workload::prefill(generation.prompt))),
                       format_seconds(model.time_s(results.workload())));
  };
  return fmt::format(
      "With flash attention the prompt takes {}; without it, {}. A plan takes the better.\n",
      speed(true), speed(false));
}

}  // namespace shardprof
