#include "orchestrator/plan/workloads/choose.hpp"

#include <fmt/format.h>

#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/layouts.hpp"
#include "orchestrator/plan/workloads/forward.hpp"
#include "orchestrator/plan/workloads/generation.hpp"
#include "orchestrator/plan/workloads/llama_cpp.hpp"
#include "orchestrator/plan/workloads/training.hpp"
#include "orchestrator/process/worker.hpp"
#include "orchestrator/results/conflicts.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {
namespace {

void refuse_flags_of_others(const PlanRequest& request, const Scenario& scenario,
                            const Results& first) {
  if (!first.generation &&
      (request.generation.any() || request.objective || request.limits.are_on_tokens() ||
       request.traffic.any() || request.traffic.sequences || request.traffic.batch_tokens)) {
    throw UsageError(fmt::format(
        "these results are of {}, so flags about tokens and users do not apply; profile with -p "
        "for generation",
        scenario.kind_text()));
  }
  if (!first.training && (request.training.any() || is_for_training(request.cuts_for) ||
                          (request.training.replicas && !first.generation))) {
    throw UsageError(fmt::format(
        "these results are of {}, and have no figures for training; profile with --train",
        scenario.kind_text()));
  }
  if (first.under_llama_cpp()) return;
  if ((request.traffic.sequences || request.traffic.batch_tokens) && !request.traffic.any() &&
      !counts_blocks(request.cuts_for)) {
    throw UsageError(
        "--max-sequences and --max-batch-tokens are for a server; give its --format, or "
        "--request-rate");
  }
  if (request.cuts_for == llama_cpp_name)
    throw UsageError("these results are not of llama.cpp; profile the model's GGUF file with -M");
  if (request.flash_attention) throw UsageError("--flash-attn is for results of llama.cpp");
  if (request.micro_batch) throw UsageError("--ubatch-size is for results of llama.cpp");
}

std::unique_ptr<Pipeline> pipeline_on(const PlanRequest& request, Scenario scenario,
                                      std::vector<std::string>& warnings) {
  const Results none;
  const Results& first = scenario.profiles.empty() ? none : scenario.profiles[0];
  refuse_flags_of_others(request, scenario, first);
  if (first.under_llama_cpp()) return llama_cpp_pipeline(request, std::move(scenario));
  if (first.training) check_training(request, scenario);
  restrict_cuts(scenario, request.cuts_for, warnings);
  std::unique_ptr<Pipeline> pipeline =
      first.generation
          ? std::make_unique<GenerationPipeline>(request, std::move(scenario))
          : (first.training ? training_pipeline : forward_pipeline)(request, std::move(scenario));
  refuse_if_unmeasured(pipeline->scenario.problem);
  return pipeline;
}

/// Returns how many stages the profiled machine has cores for.
int stages_with_cores(const Results& profile) {
  const auto cores = profile.system.cores.quantity();
  const auto threads = profile.settings.threads.quantity();
  if (profile.is_accelerated() || !cores || threads.value_or(0) == 0) return limits::hosts;
  return static_cast<int>(std::clamp<double>(*cores / *threads, 1, limits::hosts));
}

/// Gives each of so many stages an equal share of the one machine's memory.
void share_memory(Scenario& scenario, int stages) {
  scenario.problem.most_stages = stages;
  for (HostType& type : scenario.problem.types)
    type.capacity.memory_bytes = std::floor(type.capacity.memory_bytes / stages);
}

/// Fewer stages each get more of the memory, so this tries several numbers of them.
int best_sharers(const Pipeline& pipeline) {
  constexpr int all_up_to = 8;
  const int most = pipeline.scenario.problem.usable_hosts();
  std::pair<double, int> best{0, 1};
  for (int stages = 1; stages <= most;
       stages = stages < all_up_to || stages == most ? stages + 1 : std::min(2 * stages, most)) {
    const std::unique_ptr<Pipeline> own = pipeline.copy();
    share_memory(own->scenario, stages);
    try {
      own->search();
    } catch (const Error&) {
      continue;  // If none fits, the search on one stage says why.
    }
    const double merit = pipeline.request.fills_stages ? stages : own->samples_per_s();
    if (merit > best.first) best = {merit, stages};
  }
  return best.second;
}

/// The stages of one machine can have no more cores and memory together than it has.
void search_within_machine(Pipeline& pipeline) {
  Scenario& scenario = pipeline.scenario;
  const PlanRequest& request = pipeline.request;
  std::string note;
  if (request.is_one_machine && !scenario.profiles.empty()) {
    const int most = stages_with_cores(scenario.profiles[0]);
    const bool takes_turns = pipeline.takes_turns() && !request.limits.are_on_tokens() &&
                             !counts_blocks(request.cuts_for);
    if (!takes_turns && most < scenario.problem.usable_hosts()) {
      scenario.problem.most_stages = most;
      note = "the profiled machine has cores for only " + counted(most, "stage") +
             "; profile with fewer --threads for more";
    }
    const auto is_detected = [](const ClusterType& type) {
      return !type.resources.states_memory();
    };
    if (std::ranges::all_of(scenario.cluster, is_detected) &&
        scenario.problem.types[0].capacity.memory_bytes < unlimited)
      share_memory(scenario, best_sharers(pipeline));
  }
  try {
    pipeline.search();
  } catch (const Error& error) {
    if (note.empty()) throw;
    throw Error(error.what() + (". Note that " + note));
  }
  if (!note.empty()) pipeline.notes.push_back(note);
}

LayoutRules rules_for(const PlanRequest& request, const Results& first) {
  if (first.under_llama_cpp()) {
    throw UsageError(
        "a plan for llama.cpp has no tensor ranks or replicas, and lists each device as a host; "
        "leave out --tensor-parallel, --replicas and the hosts' number of devices");
  }
  const std::string& consumer = request.cuts_for;
  LayoutRules rules{.copies_heads = !lays_out_blocks(consumer),
                    .has_equal_hosts = counts_blocks(consumer),
                    .is_server = counts_blocks(consumer) || request.traffic.any()};
  if (!consumer.empty() && !counts_blocks(consumer) && !lays_out_blocks(consumer))
    rules.no_degree = consumer + " has no tensor parallelism";
  if (request.will_run && !first.generation)
    rules.no_degree = "verify runs tensor ranks only for generation";
  if (!first.generation) return rules;
  const bool has_no_users = rules.is_server || request.limits.are_on_tokens();
  rules.most_replicas =
      request.generation.users.value_or(has_no_users ? limits::hosts : first.generation->users);
  if (request.objective == Objective::latency || (!consumer.empty() && !counts_blocks(consumer)))
    rules.most_replicas = 1;
  return rules;
}

/// A search that is sure to fail takes long to say what would fit.
bool lacks_memory_for_weights(const Problem& problem) {
  double bytes = 0;
  for (const HostType& type : problem.types)
    bytes += static_cast<double>(type.hosts.size()) * type.capacity.memory_bytes;
  const StageModel all(problem, problem.types[0].capacity, {1, problem.layers()});
  return bytes < static_cast<double>(all.weights_bytes());
}

using Opener = std::function<std::unique_ptr<Pipeline>(const Layout&)>;

/// If none has a plan it returns the one with the most memory, whose search then says why.
Layout best_layout(const std::vector<Layout>& layouts, const Opener& open, Console& console) {
  std::map<int, Merit> by_degree;
  std::pair<Merit, Layout> best{{}, layouts.back()};
  int most_devices = 0;
  for (const Layout& layout : layouts) {
    const std::unique_ptr<Pipeline> own = open(layout);
    const int devices = layout.degree * own->scenario.problem.usable_hosts();
    if (by_degree.empty() && devices >= most_devices)
      std::tie(most_devices, best.second) = std::pair(devices, layout);
    if (lacks_memory_for_weights(own->scenario.problem)) continue;
    try {
      search_within_machine(*own);
    } catch (const Error&) {
      continue;
    }
    const Merit merit = own->merit();
    if (merit.beats(by_degree[layout.degree])) by_degree[layout.degree] = merit;
    if (merit.beats(best.first)) best = {merit, layout};
  }
  const auto describe = [](const auto& entry) {
    return fmt::format("{} with {}", entry.second.text, counted(entry.first, "tensor rank"));
  };
  if (by_degree.size() > 1 && !open(best.second)->scenario.is_of_stand_in())
    console.note("the best plans give " + join(by_degree, ", and ", describe));
  return best.second;
}

/// It has no stages yet.
std::unique_ptr<Pipeline> prepared(const PlanRequest& request, Scenario whole, Console& console) {
  std::vector<std::string> warnings;
  std::string python_note;
  const auto open = [&](Scenario scenario) {
    warnings = std::exchange(scenario.warnings, {});
    std::unique_ptr<Pipeline> pipeline = pipeline_on(request, std::move(scenario), warnings);
    python_note = allow_for_python(pipeline->scenario);
    return pipeline;
  };
  std::unique_ptr<Pipeline> pipeline;
  if (whole.with_shares) {
    const LayoutRules rules = rules_for(request, whole.profiles[0]);
    std::vector<std::string> notes;
    const std::vector<Layout> layouts = layouts_for(whole, request, rules, notes);
    for (const std::string& note : notes) console.note(note);
    const Opener open_at = [&](const Layout& one) {
      return open(laid_out(whole, request, rules, one));
    };
    pipeline = open_at(layouts.size() > 1 ? best_layout(layouts, open_at, console) : layouts[0]);
  } else {
    pipeline = open(std::move(whole));
  }
  if (!python_note.empty()) console.note(python_note);
  std::ranges::for_each(warnings, warnings_to(console));
  return pipeline;
}

/// Returns one for each batch size among the results, the smallest first.
std::vector<PlanRequest> requests_by_batch(const PlanRequest& request) {
  std::map<int, std::vector<std::string>> files;  // a pipe cannot be read twice, so it has no size
  for (const std::string& file : request.results)
    files[fs::is_regular_file(file) ? read_results(file).batch_size : 0].push_back(file);
  if (files.size() < 2) return {request};
  std::vector<PlanRequest> requests;
  for (const auto& [batch, own] : files) {
    if (own.size() != files.begin()->second.size()) {
      throw UsageError(fmt::format(
          "there are {} at batch {}, but {} at batch {}; give every host's at each size",
          counted(std::ssize(own), "results file"), batch, files.begin()->second.size(),
          files.begin()->first));
    }
    requests.emplace_back(request).results = own;
  }
  return requests;
}

/// Remembers the first scenario's model.
class SameModel {
 public:
  void check(const Scenario& scenario) {
    const Results& profile = scenario.profiles.at(0);
    if (!first_) first_ = profile;
    std::vector<Conflict> conflicts = find_model_conflicts(*first_, profile);
    if (!are_known_alike(*first_, profile))
      conflicts.push_back({"model name", first_->model_name, profile.model_name});
    if (conflicts.empty()) return;
    throw Error("the results at the several batch sizes are not of the same model and layers (" +
                describe_conflicts(conflicts, "the first", scenario.profile_files.at(0)) + ")");
  }

 private:
  std::optional<Results> first_;
};

std::unique_ptr<Pipeline> at_best_batch(const std::vector<PlanRequest>& requests,
                                        Console& console) {
  std::unique_ptr<Pipeline> best;
  std::vector<std::string> findings;
  bool is_misused = true;
  SameModel model;
  for (const PlanRequest& request : requests) {
    Scenario scenario = read_scenario(request);
    model.check(scenario);
    std::string& finding = findings.emplace_back(fmt::format("at batch {}, ", scenario.batch_size));
    try {
      std::unique_ptr<Pipeline> own = prepared(request, std::move(scenario), console);
      search_within_machine(*own);
      finding += fmt::format("{} takes {}", own->metrics().front().subject,
                             format_seconds(own->objective_s(own->plan.stages)));
      if (!best || own->samples_per_s() > best->samples_per_s()) best = std::move(own);
    } catch (const Error& error) {
      finding += error.what();
      if (findings.size() == 1) is_misused = dynamic_cast<const UsageError*>(&error) != nullptr;
    }
  }
  if (!best && is_misused) throw UsageError(findings.front());
  if (!best) throw Error(findings.front());
  for (const std::string& finding : findings) console.note(finding);
  return best;
}

}  // namespace

Stages stages_of_partition(const Problem& problem, const std::vector<LayerRange>& partition,
                           const std::string& flag) {
  if (partition.back().last != problem.layers()) {
    throw UsageError(fmt::format("{} ends at layer {}, but the model has {}", flag,
                                 partition.back().last, counted(problem.layers(), "layer")));
  }
  const std::size_t hosts = problem.hosts_for(partition.size());
  if (hosts * problem.stages_per_host() != partition.size()) {
    throw UsageError(fmt::format("{} has {}, but each host is to have {}", flag,
                                 counted(std::ssize(partition), "stage"),
                                 problem.stages_per_host()));
  }
  const std::size_t replicas = problem.step ? problem.step->replicas : 1;
  Stages stages;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    const std::vector<std::string>& all = problem.types[type].hosts;
    for (const std::string& host : std::span(all).first(all.size() / replicas))
      stages.push_back({type, host});
  }
  if (hosts > stages.size() || std::cmp_greater(hosts * replicas, problem.usable_hosts())) {
    throw UsageError(fmt::format("{} has more stages than there are hosts for; it needs {}{}", flag,
                                 hosts, replicas > 1 ? " for each replica" : ""));
  }
  stages.resize(partition.size());
  for (std::size_t i = 0; i < stages.size(); ++i)
    stages[i] = {stages[i % hosts].type, stages[i % hosts].host, partition[i]};
  return stages;
}

void adopt_partition(Pipeline& pipeline, const std::vector<LayerRange>& partition) {
  if (!pipeline.plan.stages.empty())
    throw UsageError("--partition needs results at one batch size; leave the others out");
  pipeline.adopt(stages_of_partition(pipeline.scenario.problem, partition, "--partition"));
}

std::unique_ptr<Pipeline> open_pipeline(const PlanRequest& request, Console& console) {
  if (request.limits.latency_s || request.training.global_batch) {
    const std::vector<PlanRequest> requests = requests_by_batch(request);
    if (requests.size() > 1) return at_best_batch(requests, console);
  }
  return prepared(request, read_scenario(request), console);
}

void complete_plan(Pipeline& pipeline, Console& console) {
  if (pipeline.plan.stages.empty()) search_within_machine(pipeline);
  pipeline.check();
  std::ranges::for_each(pipeline.warnings(), warnings_to(console));
  for (const std::string& note : std::exchange(pipeline.notes, {})) console.note(note);
}

void complete_given_plan(Pipeline& pipeline, Console& console) {
  pipeline.is_unproved = true;
  complete_plan(pipeline, console);
  if (!pipeline.cost({}).fits)
    console.warning("a stage of this partition is predicted not to fit in its host's memory");
}

std::unique_ptr<Pipeline> choose_plan(const PlanRequest& request, Console& console) {
  std::unique_ptr<Pipeline> pipeline = open_pipeline(request, console);
  complete_plan(*pipeline, console);
  return pipeline;
}

void note_unmeasured_sharing(const Problem& problem, const Stages& stages, Console& console) {
  const auto hosts = static_cast<std::int64_t>(problem.hosts_for(stages.size()));
  const double at_once = std::min(static_cast<double>(hosts), problem.most_at_once);
  for (const Stage& stage : stages) {
    int measured = 1;
    for (const Factor& one :
         problem.types[stage.type].capacity.layers.at(stage.layers.first - 1).factors)
      measured = std::max(measured, one.stages);
    if (at_once <= measured) continue;
    console.note(fmt::format(
        "stages on one machine slow each other down, but the profile has tried {}, so this may be "
        "too hopeful; profile with --trial and with --threads that leave cores for {}",
        measured > 1 ? fmt::format("only {} at once", measured) : "none at once",
        counted(hosts, "stage")));
    return;
  }
}

}  // namespace shardprof
