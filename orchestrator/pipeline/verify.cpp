#include "orchestrator/pipeline/verify.hpp"

#include <cmath>
#include <fmt/format.h>
#include <ranges>
#include <unistd.h>

#include "common/limits.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/checkpoint.hpp"
#include "orchestrator/model/tokens.hpp"
#include "orchestrator/plan/choose_plan.hpp"
#include "orchestrator/profile/setup.hpp"
#include "orchestrator/results/conflicts.hpp"

namespace shardprof {
namespace {

ModelSource recorded_source(const VerifyRequest& request, const Results& profile) {
  const fs::path path = request.model.value_or(profile.settings.model_path.text());
  if (path.empty()) throw UsageError("the results do not say where the model is; give it with -M");
  if (!request.model && !fs::exists(path)) {
    throw Error(
        "the model is no longer at " + path.string() +
        "; give it with -M, or if it came from -m, repeat that profile command to cache it");
  }
  ModelSource source{.file = path, .is_gguf = profile.under_llama_cpp()};
  if (!source.is_gguf) export_if_program(source);
  source.split.granularity = profile.settings.granularity.text();
  source.split.at = profile.settings.at.value_or({});
  return source;
}

/// The libraries that the request names, else those that the profile was taken with.
std::vector<std::string> libraries_for(const VerifyRequest& request, const Results& profile) {
  return request.libraries.empty() ? profile.settings.libraries.value_or({}) : request.libraries;
}

/// The layers and inputs that were profiled. Throws if they are gone or have changed.
ProfileSetup find_profiled_model(const VerifyRequest& request, const Results& profile,
                                 Spawner& spawner, Console& console) {
  ModelRequest again{.name = profile.model_name,
                     .source = recorded_source(request, profile),
                     .keeps_later_inputs = false};
  if (const auto& generation = profile.generation) {
    again.generation = {generation->prompt, generation->gen, generation->context,
                        generation->users};
  }
  if (!request.inputs_file.empty()) {
    again.inputs.file = fs::absolute(request.inputs_file).lexically_normal();
  } else if (const auto first = profile.inputs.find(1); first != profile.inputs.end()) {
    const std::string& file = first->second.file;
    if (!file.empty() && !fs::exists(file)) {
      throw Error("the inputs are no longer at " + file + "; give them with --inputs");
    }
  }
  const Results platform{.settings = profile.under_llama_cpp() ? profile.settings : Settings{}};
  ProfileSetup setup =
      set_up_profile(again, profile.batch_size, platform, &profile, spawner, console);
  // Random weights only stand in for others.
  if (request.model && profile.settings.random_weights) {
    setup.description.settings.model_hash = {};
  }
  if (const auto conflicts = find_conflicts(profile, setup.description); !conflicts.empty()) {
    throw Error(
        "this is not what was profiled (" +
        describe_conflicts(conflicts, "the results", setup.description.settings.model_path.text()) +
        "); give the profiled model with -M, or profile this one");
  }
  return setup;
}

/// A user's own cut takes the hosts in the order in which they are listed.
Stages stages_of_partition(const Problem& problem, const std::vector<LayerRange>& partition) {
  if (partition.back().last != problem.layers()) {
    throw UsageError(fmt::format("--partition ends at layer {}, but the model has {}",
                                 partition.back().last, counted(problem.layers(), "layer")));
  }
  if (std::ssize(partition) > problem.usable_hosts()) {
    throw UsageError("--partition has more stages than there are hosts");
  }
  Stages stages;
  for (std::size_t type = 0; type < problem.types.size(); ++type) {
    for (const std::string& host : problem.types[type].hosts) {
      if (stages.size() < partition.size())
        stages.push_back({type, host, partition[stages.size()]});
    }
  }
  return stages;
}

Stages choose_stages(const VerifyRequest& request, Scenario& scenario, Console& console) {
  if (request.partition.empty()) {
    PlanRequest wanted = request.plan;
    wanted.fills_stages = wanted.stages.has_value();
    const Plan plan = plan_or_explain(wanted, scenario, console);
    if (plan.bound_s) console.note(describe_gap(scenario, plan));
    return plan.stages;
  }
  Stages stages = stages_of_partition(scenario.problem, request.partition);
  adopt_stages(scenario, stages, console);
  if (!cost_of(scenario.problem, stages).fits) {
    console.warning("a stage of this partition is predicted not to fit in its host's memory");
  }
  return stages;
}

int microbatches_to_time(const VerifyRequest& request, const Verdict& verdict) {
  constexpr double enough_s = 5;
  const auto enough_of = [&](double each_s, double least, double most) {
    return request.microbatches.value_or(
        static_cast<int>(std::clamp(std::ceil(enough_s / each_s), least, most)));
  };
  const std::optional<TokenCost>& tokens = verdict.predicted.tokens;
  if (!tokens) return enough_of(verdict.predicted.bottleneck_s, 10, 500);
  // The first token comes once in each, so it takes three to have a median.
  constexpr double long_s = 20;
  const double each_s = tokens->ttft_s + tokens->tpot_s * (verdict.scenario.generation->gen - 1);
  return enough_of(each_s, each_s < long_s ? 3 : 1, 20);
}

/// The text decides the prompt's length, and so comes before the plan.
void take_text(const VerifyRequest& request, Verdict& verdict, Spawner& spawner, Console& console) {
  Scenario& scenario = verdict.scenario;
  if (!scenario.generation) {
    if (request.text)
      throw UsageError(
          "--text is a prompt, but these results are of a forward pass; profile with -p");
    return;
  }
  if (!request.inputs_file.empty())
    throw UsageError("--inputs is for a forward pass; give a prompt with --text");
  if (!request.text) return;
  const Results& profile = scenario.profiles.front();
  const std::vector<std::int64_t> ids = encode_text(
      prepare_layers(recorded_source(request, profile), spawner, console), *request.text, spawner);
  GenerationRequest asked = request.plan.generation;
  asked.prompt = static_cast<int>(ids.size());
  scenario.generation = settle(asked, *profile.generation);
  verdict.prompts.assign(scenario.generation->users, ids);
}

Verdict predict(const VerifyRequest& request, Scenario asked, Transport& transport,
                Console& console) {
  const Transfers transfers = transport.transfers();
  Verdict verdict{std::move(asked)};
  Scenario& scenario = verdict.scenario;
  take_text(request, verdict, transport.spawner(), console);
  verdict.stages = choose_stages(request, scenario, console);
  verdict.predicted = predicted_figures(scenario, verdict.stages, transfers);
  verdict.timed_microbatches = microbatches_to_time(request, verdict);
  if (scenario.generation) {
    if (token_cost(scenario, verdict.stages).ttft_s >
            verdict.predicted.tokens->ttft_s * (1 + 1e-9) &&
        transfers == Transfers::free) {
      console.note("there is no network here, so the prediction leaves out the plan's transfers");
    }
    return verdict;
  }
  const PipelineCost cost = cost_of(scenario.problem, verdict.stages);
  if (cost.bottleneck_s() > verdict.predicted.bottleneck_s) {
    console.note(
        "a transfer is the plan's bottleneck, but there is no network here: the prediction "
        "is for compute alone");
  } else if (cost.bottleneck_s() > cost.stages[cost.slowest].compute_s) {
    console.note(fmt::format("the transfer after stage {} is the bottleneck", cost.slowest + 1));
  }
  return verdict;
}

/// With the kind of device and the threads with which each was profiled.
std::vector<PlacedStage> wanted_places(const VerifyRequest& request, const Scenario& scenario,
                                       const Stages& stages, Console& console) {
  if (!request.devices.empty() && request.devices.size() < stages.size()) {
    throw UsageError("--devices must name one for each of " + counted(std::ssize(stages), "stage"));
  }
  std::vector<PlacedStage> places;
  for (const Stage& stage : stages) {
    const Results& profile = scenario.profiles[stage.type];
    const std::string kind = profile.kind_of_device();
    Place place{.device = request.devices.empty() ? kind : request.devices[places.size()],
                .host = stage.host};
    if (device_kind(place.device) != kind) {
      throw UsageError(fmt::format("stage {} was profiled on {}, not {}", places.size() + 1, kind,
                                   place.device));
    }
    const Recorded<int>& threads = profile.settings.threads;
    if (!threads) console.warning("the profile does not record its threads; one is used");
    if (threads && !profile.is_accelerated())
      place.threads = static_cast<int>(threads.node.as_int(1, limits::threads));
    places.push_back({stage.layers, place, stage.type, libraries_for(request, profile)});
  }
  return places;
}

void refuse_shortages(const VerifyRequest& request, const std::vector<std::string>& shortages,
                      Console& console) {
  for (const std::string& shortage : shortages) {
    if (shortage.empty()) continue;
    if (!request.oversubscribe) throw Error(shortage + ". --oversubscribe runs it anyway");
    console.warning("oversubscribed, so expect it to be slower than predicted: " + shortage);
  }
}

/// The schedule: one microbatch after another, through so many queues in all.
msg::Stream stream_through(std::size_t queues, int timed_microbatches) {
  // Until the compiler has optimised a stage and its memory is paged in.
  constexpr int slow_passes = 3;
  // A stage can be a full queue ahead of the next, and none may be timed while another is slow.
  return {.warmups = slow_passes + queue_slots * static_cast<int>(queues),
          .timed = timed_microbatches,
          .checked = checked_microbatches};
}

/// The other schedule: whole conversations, after short ones that warm the stages up.
msg::Stream conversations_of(const Verdict& verdict) {
  const Scenario& scenario = verdict.scenario;
  const Generation& generation = scenario.generation.value();
  return {.warmups = 1,
          .timed = verdict.timed_microbatches,
          .generate =
              msg::Generate{verdict.prompts, generation.gen, generation.context,
                            Serving(scenario.problem, generation, scenario.groups).group_sizes()}};
}

Verdict run_plan(const VerifyRequest& request, Scenario asked, Transport& transport,
                 Console& console) {
  Verdict verdict = predict(request, std::move(asked), transport, console);
  const Scenario& scenario = verdict.scenario;
  catch_signals();

  std::vector<PlacedStage> stages = wanted_places(request, scenario, verdict.stages, console);
  if (scenario.llama_hosts.empty())
    transport.spawner().set_up_with({.libraries = stages.front().libraries});
  refuse_shortages(request, transport.place(scenario, verdict.predicted, stages), console);
  const ProfileSetup setup = find_profiled_model(request, scenario.profiles[stages.front().type],
                                                 transport.spawner(), console);
  const auto every_layer = std::views::iota(1, setup.model.size() + 1);
  fetch_weights(setup.model, {every_layer.begin(), every_layer.end()}, console);
  refuse_shortages(request, transport.load(setup, stages), console);
  verdict.places.reserve(stages.size());
  for (const PlacedStage& stage : stages) verdict.places.push_back(stage.place);

  const std::size_t queues = transport.queues_per_link() * (stages.size() - 1);
  const std::optional<Generation>& generation = scenario.generation;
  if (generation && !request.text) {
    verdict.prompts = made_up_prompts(setup.model.manifest, generation->users, generation->prompt);
  }
  const std::vector<msg::Streamed> run = transport.stream(
      generation ? conversations_of(verdict) : stream_through(queues, verdict.timed_microbatches));
  verdict.measured = measured_figures(scenario, verdict.stages, run);
  verdict.tokens = run.back().generated.tokens;
  verdict.difference = transport.check_outputs(verdict.tokens);
  if (request.text)
    verdict.answer = decode_ids(setup.model, verdict.tokens.at(0), transport.spawner());
  return verdict;
}

}  // namespace

Verdict verify_here(const VerifyRequest& request, Console& console) {
  Scenario scenario = read_scenario(request.plan, console);
  if (!scenario.llama_hosts.empty() && !request.devices.empty())
    throw UsageError("under llama.cpp the profiles name the devices; leave out --devices");
  const std::unique_ptr<Transport> transport =
      scenario.llama_hosts.empty()
          ? local_transport(request.cpus, request.timeout_s, console)
          : llama_cpp_transport(scenario.profiles[0], request.cpus, request.timeout_s, console);
  return run_plan(request, std::move(scenario), *transport, console);
}

Verdict verify(const VerifyRequest& request, Transport& transport, Console& console) {
  Scenario scenario = read_scenario(request.plan, console);
  if (!scenario.llama_hosts.empty()) {
    throw UsageError(
        "llama.cpp reaches other hosts through their rpc-servers; run verify on the "
        "main host alone, without mpirun or srun");
  }
  return run_plan(request, std::move(scenario), transport, console);
}

}  // namespace shardprof
