#include <fmt/format.h>
#include <unistd.h>

#include <cmath>

#include "common/limits.hpp"
#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/commands/verify_model.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/report/plan_view.hpp"
#include "orchestrator/report/verify_view.hpp"
#include "orchestrator/system/disturbances.hpp"
#include "orchestrator/system/machine.hpp"
#include "orchestrator/verify/pipeline.hpp"

namespace shardprof {
namespace {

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

Stages choose_stages(const VerifyCommand& command, const Scenario& scenario, Console& console) {
  if (command.partition.empty()) {
    const Plan plan = plan_or_explain(scenario, console);
    if (plan.bound_s) console.note(describe_gap(scenario, plan));
    return plan.stages;
  }
  Stages stages = stages_of_partition(scenario.problem, command.partition);
  if (!cost_of(scenario.problem, stages).fits) {
    console.warning("a stage of this partition is predicted not to fit in its host's memory");
  }
  return stages;
}

/// Each stage runs as it was profiled.
std::vector<Place> wanted_places(const VerifyCommand& command, const Scenario& scenario,
                                 const Stages& stages, Console& console) {
  if (!command.devices.empty() && command.devices.size() < stages.size()) {
    throw UsageError("--devices must name one for each of " + counted(std::ssize(stages), "stage"));
  }
  const std::string this_cpu = describe_machine().text_or("cpu", "");
  std::vector<Place> places;
  for (const Stage& stage : stages) {
    const Results& profile = scenario.profiles[stage.type];
    const std::string kind = device_kind(profile.settings.text_or("device", "cpu"));
    Place place{command.devices.empty() ? kind : command.devices[places.size()]};
    if (device_kind(place.device) != kind) {
      throw UsageError(fmt::format("stage {} was profiled on {}, not {}", places.size() + 1, kind,
                                   place.device));
    }
    const yaml::Node* threads = profile.settings.find("threads");
    if (threads == nullptr) console.warning("the profile does not record its threads; one is used");
    if (threads != nullptr && kind == "cpu") {
      place.threads = static_cast<int>(threads->as_int(1, limits::threads));
    }
    if (const std::string cpu = profile.system.text_or("cpu", this_cpu); cpu != this_cpu) {
      console.warning("a stage was profiled on another CPU (" + cpu +
                      "), so its time will differ here");
    }
    places.push_back(place);
  }
  return places;
}

Hardware find_hardware(const std::vector<Place>& places, Spawner& spawner) {
  Hardware hardware{cores_of(allowed_cpus()), cpu_quota()};
  for (const Place& place : places) {
    const std::string kind = device_kind(place.device);
    if (kind == "cpu" || hardware.accelerators.contains(kind)) continue;
    hardware.accelerators[kind] =
        spawner.start()->ask(msg::DescribeRuntime{place.device}).accelerator.value().count;
  }
  return hardware;
}

std::string memory_shortage(const Figures& predicted) {
  double needed = 0;
  for (const StageFigures& stage : predicted.stages) needed += stage.peak_rss_bytes;
  const auto available = static_cast<double>(available_memory_bytes());
  if (needed <= available) return "";
  return fmt::format("the stages would take {} together, but this machine has {} available",
                     format_bytes(needed), format_bytes(available));
}

void check_room(const VerifyCommand& command, const Placement& placement, const Figures& predicted,
                Console& console) {
  for (const std::string& shortage : {placement.shortage, memory_shortage(predicted)}) {
    if (shortage.empty()) continue;
    if (!command.oversubscribe) throw Error(shortage + ". --oversubscribe runs it anyway");
    console.warning("oversubscribed, so expect it to be slower than predicted: " + shortage);
  }
  if (placement.shares_cores) {
    console.warning("some threads share a physical core, which can make them slower than profiled");
  }
}

int microbatches_to_time(const VerifyCommand& command, const Figures& predicted) {
  constexpr double enough_s = 5;
  constexpr double least = 10;
  constexpr double most = 500;
  return command.microbatches.value_or(
      static_cast<int>(std::clamp(std::ceil(enough_s / predicted.bottleneck_s), least, most)));
}

}  // namespace

int run(const VerifyCommand& command, Console& console) {
  const Scenario scenario = read_scenario(command.options, console);
  Verdict verdict{choose_stages(command, scenario, console)};
  verdict.predicted = predicted_figures(scenario, verdict.stages);
  verdict.timed_microbatches = microbatches_to_time(command, verdict.predicted);
  const PipelineCost cost = cost_of(scenario.problem, verdict.stages);
  if (cost.bottleneck_s() > verdict.predicted.bottleneck_s) {
    console.note(
        "a transfer is the plan's bottleneck, but there is no network here: the prediction "
        "is for compute alone");
  }

  catch_signals();
  if (command.cpus) pin_to(*command.cpus);
  const Results& profile = scenario.profiles[verdict.stages.front().type];
  const PipelineOptions options{libraries_for(command, profile), verdict.timed_microbatches,
                                command.timeout_s};
  std::optional<Spawner> spawner(
      WorkerOptions{.spawn = Spawn::fork,
                    .setup = {.libraries = options.libraries},
                    .patience = {std::chrono::duration<double>(command.timeout_s)}});
  const std::vector<Place> wanted = wanted_places(command, scenario, verdict.stages, console);
  const Placement placement = place_stages(wanted, find_hardware(wanted, *spawner));
  check_room(command, placement, verdict.predicted, console);
  verdict.places = placement.places;
  const ProfileSetup setup = find_profiled_model(command, profile, *spawner, console);
  spawner.reset();

  std::vector<PlacedStage> stages;
  int threads = 0;
  for (const Stage& stage : verdict.stages) {
    stages.push_back({stage.layers, verdict.places[stages.size()]});
    threads += stages.back().place.threads;
  }
  const Cpus cpus = allowed_cpus();
  const Activity before = read_activity(cpus, {::getpid()});
  const PipelineRun run = run_pipeline(setup.model, *setup.inputs.at(1), stages, options, console);
  const Activity after = read_activity(cpus, {::getpid()});

  verdict.measured = measured_figures(scenario, verdict.stages, run.stages);
  verdict.checked_microbatches = run.checked_microbatches;
  verdict.outputs_match = run.difference.empty();
  print_result(command.format == "json"
                   ? verify_json(scenario, verdict)
                   : verify_table(scenario, verdict, Style::of(STDOUT_FILENO)));
  const auto cpu_count = static_cast<int>(cpus.size());
  for (const std::string& warning :
       disturbances(before, after, cpu_count, std::min(threads, cpu_count), "verify again")) {
    console.warning(warning);
  }
  if (verdict.outputs_match) return 0;
  throw Error("the stages' outputs do not match the unsplit chain's: " + run.difference);
}

}  // namespace shardprof
