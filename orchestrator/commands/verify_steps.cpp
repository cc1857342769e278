#include "orchestrator/commands/verify_steps.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cmath>

#include "common/limits.hpp"
#include "orchestrator/commands/plan_setup.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/report/plan_view.hpp"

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

int microbatches_to_time(const VerifyCommand& command, const Figures& predicted) {
  constexpr double enough_s = 5;
  constexpr double least = 10;
  constexpr double most = 500;
  return command.microbatches.value_or(
      static_cast<int>(std::clamp(std::ceil(enough_s / predicted.bottleneck_s), least, most)));
}

}  // namespace

Verdict predict(const VerifyCommand& command, const Scenario& scenario, Transfers transfers,
                Console& console) {
  Verdict verdict{choose_stages(command, scenario, console)};
  verdict.predicted = predicted_figures(scenario, verdict.stages, transfers);
  verdict.timed_microbatches = microbatches_to_time(command, verdict.predicted);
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

std::vector<Place> wanted_places(const VerifyCommand& command, const Scenario& scenario,
                                 const Stages& stages, Console& console) {
  if (!command.devices.empty() && command.devices.size() < stages.size()) {
    throw UsageError("--devices must name one for each of " + counted(std::ssize(stages), "stage"));
  }
  std::vector<Place> places;
  for (const Stage& stage : stages) {
    const Results& profile = scenario.profiles[stage.type];
    const std::string kind = profile.kind_of_device();
    Place place{command.devices.empty() ? kind : command.devices[places.size()]};
    if (device_kind(place.device) != kind) {
      throw UsageError(fmt::format("stage {} was profiled on {}, not {}", places.size() + 1, kind,
                                   place.device));
    }
    const yaml::Node* threads = profile.settings.find("threads");
    if (threads == nullptr) console.warning("the profile does not record its threads; one is used");
    if (threads != nullptr && !profile.is_accelerated()) {
      place.threads = static_cast<int>(threads->as_int(1, limits::threads));
    }
    places.push_back(place);
  }
  return places;
}

void warn_of_other_cpu(const Results& profile, const std::string& cpu, const std::string& where,
                       Console& console) {
  const std::string profiled = profile.system.text_or("cpu", cpu);
  if (profiled == cpu) return;
  console.warning(fmt::format(
      "a stage was profiled on another CPU ({}), so its time will differ {}", profiled, where));
}

std::string memory_shortage(double needed_bytes, std::uint64_t available_bytes,
                            const std::string& machine) {
  const auto available = static_cast<double>(available_bytes);
  if (needed_bytes <= available) return "";
  return fmt::format("the stages would take {} together, but {} has {} available",
                     format_bytes(needed_bytes), machine, format_bytes(available));
}

void heed_shortage(const VerifyCommand& command, const std::string& shortage, Console& console) {
  if (shortage.empty()) return;
  if (!command.oversubscribe) throw Error(shortage + ". --oversubscribe runs it anyway");
  console.warning("oversubscribed, so expect it to be slower than predicted: " + shortage);
}

std::vector<PlacedStage> placed_stages(const Verdict& verdict) {
  std::vector<PlacedStage> stages;
  stages.reserve(verdict.stages.size());
  for (const Stage& stage : verdict.stages) {
    stages.push_back({stage.layers, verdict.places[stages.size()]});
  }
  return stages;
}

int report(const VerifyCommand& command, const Scenario& scenario, Verdict verdict,
           const PipelineRun& run) {
  verdict.measured = measured_figures(scenario, verdict.stages, run.stages);
  verdict.checked_microbatches = checked_microbatches;
  verdict.outputs_match = run.difference.empty();
  print_result(command.format == "json"
                   ? verify_json(scenario, verdict)
                   : verify_table(scenario, verdict, Style::of(STDOUT_FILENO)));
  if (verdict.outputs_match) return 0;
  throw Error("the stages' outputs do not match the unsplit chain's: " + run.difference);
}

}  // namespace shardprof
