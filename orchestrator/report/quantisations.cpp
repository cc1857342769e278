#include "orchestrator/report/quantisations.hpp"

#include <fmt/format.h>

#include "orchestrator/base/json.hpp"
#include "orchestrator/plan/reserve.hpp"
#include "orchestrator/plan/scenario.hpp"
#include "orchestrator/plan/workloads/pipeline.hpp"
#include "orchestrator/plan/workloads/serving.hpp"
#include "orchestrator/results/corrections.hpp"

namespace shardprof {
namespace {

int context_that_fits(const Results& results, const Generation& generation,
                      std::optional<double> memory_bytes) {
  Problem problem = problem_on_one_host(results);
  double& memory = problem.types[0].capacity.memory_bytes;
  memory = memory_bytes.value_or(memory - Reserve().bytes_of(memory, true, results));
  const int first = results.under_llama_cpp() && results.is_accelerated() ? 2 : 1;
  // A plan goes by llama.cpp's dry run, and rounds each of its figures up to whole MiB.
  constexpr double rounding_bytes = 3 << 20;
  if (results.under_llama_cpp())
    memory -= rounding_bytes + generation.users * problem.cut_bytes.back();
  const auto fits = [&](const Generation& one) {
    return serving_cost(problem, one, 1, {{.layers = {first, results.layers}}}).fits;
  };
  return longest_context(generation, fits).value_or(limits::tokens);
}

Quantisation judge_file(const ResultsFile& file, Generation generation,
                        std::optional<double> memory_bytes) {
  const Results& asked = file.results;
  generation.positions = asked.generation->positions;
  const Results on = as_in_stages(with_attention(asked, true));
  const Results off = as_in_stages(with_attention(asked, false));
  const Results& results =
      ModelCurves(on).answer_s(generation) <= ModelCurves(off).answer_s(generation) ? on : off;
  const ModelCurves model(results);
  const Workload step = Workload::decode(generation.users, generation.typical_context());
  DistinctWeights weights;
  for (const auto& [range, row] : results.layer_rows)
    weights.add(row.weights_bytes.value_or(0), row.shared_weights);
  return {
      .file = file.path,
      .name = results.settings.quantisation.value_or(results.dtype),
      .weights_bytes = weights.bytes(),
      .flash_attention = results.settings.flash_attention.text(),
      .prompt_tokens_per_s = generation.prompt / model.time_s(Workload::prefill(generation.prompt)),
      .tokens_per_s = generation.users / model.time_s(step, generation.gen),
      .max_context = std::max(context_that_fits(on, generation, memory_bytes),
                              context_that_fits(off, generation, memory_bytes))};
}

}  // namespace

bool are_of_other_files(const Results& first, const Results& second) {
  return first.under_llama_cpp() && second.under_llama_cpp() &&
         first.settings.model_hash.text() != second.settings.model_hash.text() &&
         missing_layers(first).empty() && missing_layers(second).empty();
}

SideBySide set_side_by_side(const std::vector<ResultsFile>& files,
                            std::optional<double> memory_bytes, Console& console) {
  const ResultsFile& first = files.at(0);
  SideBySide all;
  for (const ResultsFile& file : files) {
    if (!file.results.generation) {
      throw UsageError(file.path +
                       " is of a forward pass; only results of generation can be set "
                       "side by side, so give two files and no --memory");
    }
    if (file.results.is_of_stand_in()) {
      throw Error("the times in " + file.path +
                  " are of a stand-in for a quantised model, so they give no speed to compare");
    }
    check_whole(file.results, file.path);
    all.generation = *first.results.generation;
    all.files.push_back(judge_file(file, all.generation, memory_bytes));
    std::vector<Conflict> differences = find_all_differences(first.results, file.results);
    std::erase_if(differences, [](const Conflict& one) {
      static const std::set<std::string> telling{"layers", "generation", "cpu",      "accelerator",
                                                 "device", "threads",    "llama_cpp"};
      return !telling.contains(one.what);
    });
    if (!differences.empty())
      console.warning("more differs than the file: " +
                      describe_conflicts(differences, first.path, file.path));
  }
  return all;
}

std::string side_by_side_table(const SideBySide& all, const Style& style) {
  Table table({{"results"},
               {"quantisation"},
               {"size", Look::number},
               {"flash attention", Look::text, Table::unless_empty},
               {"prompt", Look::number},
               {"generation", Look::number},
               {"longest context", Look::number}});
  for (const Quantisation& one : all.files) {
    table.add({one.file, one.name, format_bytes(static_cast<double>(one.weights_bytes)),
               one.flash_attention, token_rate_text(one.prompt_tokens_per_s),
               token_rate_text(one.tokens_per_s),
               one.max_context > 0 ? std::to_string(one.max_context) : "does not fit"});
  }
  return table.render(style) + "Speeds are for " + to_string(all.generation) + ".\n";
}

std::string side_by_side_json(const SideBySide& all, const std::string& object) {
  Json json = Json::parse(object);
  for (const Quantisation& one : all.files) {
    json["files"].push_back({{"results", valid_utf8(one.file)},
                             {"quantisation", one.name},
                             {"weights_bytes", one.weights_bytes},
                             {"flash_attention", one.flash_attention == "on"},
                             {"prompt_tokens_per_s", one.prompt_tokens_per_s},
                             {"tokens_per_s", one.tokens_per_s},
                             {"max_context", one.max_context}});
  }
  return json_text(json);
}

}  // namespace shardprof
