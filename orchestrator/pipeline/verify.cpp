#include "orchestrator/pipeline/verify.hpp"

#include <cmath>
#include <fmt/format.h>
#include <unistd.h>

#include "common/limits.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/plan/scenario.hpp"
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
  ModelSource source{.file = path};
  export_if_program(source);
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
  if (!request.inputs_file.empty()) {
    again.inputs.file = fs::absolute(request.inputs_file).lexically_normal();
  } else if (const auto first = profile.inputs.find(1); first != profile.inputs.end()) {
    const std::string& file = first->second.file;
    if (!file.empty() && !fs::exists(file)) {
      throw Error("the inputs are no longer at " + file + "; give them with --inputs");
    }
  }
  ProfileSetup setup = set_up_profile(again, profile.batch_size, {}, &profile, spawner, console);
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

Stages choose_stages(const VerifyRequest& request, const Scenario& scenario, Console& console) {
  if (request.partition.empty()) {
    const Plan plan = plan_or_explain(scenario, console);
    if (plan.bound_s) console.note(describe_gap(scenario, plan));
    return plan.stages;
  }
  Stages stages = stages_of_partition(scenario.problem, request.partition);
  if (!cost_of(scenario.problem, stages).fits) {
    console.warning("a stage of this partition is predicted not to fit in its host's memory");
  }
  return stages;
}

int microbatches_to_time(const VerifyRequest& request, const Figures& predicted) {
  constexpr double enough_s = 5;
  constexpr double least = 10;
  constexpr double most = 500;
  return request.microbatches.value_or(
      static_cast<int>(std::clamp(std::ceil(enough_s / predicted.bottleneck_s), least, most)));
}

Verdict predict(const VerifyRequest& request, Transfers transfers, Console& console) {
  Verdict verdict{read_scenario(request.plan, console)};
  const Scenario& scenario = verdict.scenario;
  verdict.stages = choose_stages(request, scenario, console);
  verdict.predicted = predicted_figures(scenario, verdict.stages, transfers);
  verdict.timed_microbatches = microbatches_to_time(request, verdict.predicted);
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

}  // namespace

Verdict verify(const VerifyRequest& request, Transport& transport, Console& console) {
  Verdict verdict = predict(request, transport.transfers(), console);
  const Scenario& scenario = verdict.scenario;
  catch_signals();

  std::vector<PlacedStage> stages = wanted_places(request, scenario, verdict.stages, console);
  transport.spawner().set_up_with({.libraries = stages.front().libraries});
  refuse_shortages(request, transport.place(scenario, verdict.predicted, stages), console);
  const ProfileSetup setup = find_profiled_model(request, scenario.profiles[stages.front().type],
                                                 transport.spawner(), console);
  refuse_shortages(request, transport.load(setup, stages), console);
  verdict.places.reserve(stages.size());
  for (const PlacedStage& stage : stages) verdict.places.push_back(stage.place);

  const std::size_t queues = transport.queues_per_link() * (stages.size() - 1);
  verdict.measured =
      measured_figures(scenario, verdict.stages,
                       transport.stream(stream_through(queues, verdict.timed_microbatches)));
  verdict.difference = transport.check_outputs();
  return verdict;
}

}  // namespace shardprof
