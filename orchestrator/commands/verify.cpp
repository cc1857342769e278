#include <unistd.h>

#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/commands/verify_model.hpp"
#include "orchestrator/commands/verify_steps.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/system/disturbances.hpp"
#include "orchestrator/system/machine.hpp"

namespace shardprof {
namespace {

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

void check_room(const VerifyCommand& command, const Placement& placement, const Figures& predicted,
                Console& console) {
  double needed = 0;
  for (const StageFigures& stage : predicted.stages) needed += stage.peak_rss_bytes;
  heed_shortage(command, placement.shortage, console);
  heed_shortage(command, memory_shortage(needed, available_memory_bytes(), "this machine"),
                console);
  if (placement.shares_cores) {
    console.warning("some threads share a physical core, which can make them slower than profiled");
  }
}

}  // namespace

int run(const VerifyCommand& command, Console& console) {
  const Scenario scenario = read_scenario(command.options, console);
  Verdict verdict = predict(command, scenario, Transfers::free, console);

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
  for (const Stage& stage : verdict.stages) {
    warn_of_other_cpu(scenario.profiles[stage.type], describe_machine().text_or("cpu", ""), "here",
                      console);
  }
  const Placement placement = place_stages(wanted, find_hardware(wanted, *spawner));
  check_room(command, placement, verdict.predicted, console);
  verdict.places = placement.places;
  const ProfileSetup setup = find_profiled_model(command, profile, *spawner, console);
  spawner.reset();

  int threads = 0;
  for (const Place& place : verdict.places) threads += place.threads;
  const Cpus cpus = allowed_cpus();
  const Activity before = read_activity(cpus, {::getpid()});
  const PipelineRun run =
      run_pipeline(setup.model, *setup.inputs.at(1), placed_stages(verdict), options, console);
  const Activity after = read_activity(cpus, {::getpid()});

  const auto cpu_count = static_cast<int>(cpus.size());
  for (const std::string& warning :
       disturbances(before, after, cpu_count, std::min(threads, cpu_count), "verify again")) {
    console.warning(warning);
  }
  return report(command, scenario, verdict, run);
}

}  // namespace shardprof
