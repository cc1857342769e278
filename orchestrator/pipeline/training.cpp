#include "orchestrator/pipeline/training.hpp"

#include <fmt/format.h>

namespace shardprof {
namespace {

double largest_of(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

bool are_all_finite(const msg::FirstStep& step) {
  return std::isfinite(step.loss.value_or(0)) &&
         std::ranges::all_of(step.gradients,
                             [](const auto& one) { return std::isfinite(one.norm); });
}

/// Other hardware, or other threads, add up in another order.
double tolerance_for(const Scenario& scenario, const std::vector<PlacedStage>& stages) {
  constexpr double same_order = 1e-5;
  constexpr double other_order = 1e-3;
  constexpr double few_bits = 5e-2;
  if (element_bytes(scenario.profiles[0].activation_dtype()) < 4) return few_bits;
  const std::string cpu = describe_machine().cpu;
  const auto is_like_here = [&](const PlacedStage& stage) {
    return stage.place.device == "cpu" && stage.place.threads == stages[0].place.threads &&
           scenario.profiles[stage.type].system.cpu.text() == cpu;
  };
  return std::ranges::all_of(stages, is_like_here) ? same_order : other_order;
}

bool has_room_for_model(const Scenario& scenario, const PlacedStage& first) {
  const Results& profile = scenario.profiles[first.type];
  const Problem& problem = scenario.as_profiled;
  const StageModel whole(problem, problem.types[first.type].capacity, {1, problem.layers()});
  const double room = profile.is_accelerated()
                          ? profile.system.accelerator_memory_bytes.quantity().value_or(0)
                          : static_cast<double>(available_memory_bytes());
  return whole.training_bytes(1, false) - whole.training().optimizer_bytes() -
             whole.training().master_bytes() <
         room;
}

}  // namespace

GradientCheck compare_first_steps(const std::vector<msg::FirstStep>& stages,
                                  const msg::FirstStep& unsplit, double tolerance) {
  // A gradient that should be zero has only rounding in it, of the others' size.
  constexpr double least_share = 1e-2;
  GradientCheck check{.loss = stages.back().loss.value(), .unsplit_loss = unsplit.loss.value()};
  std::map<std::string, std::vector<double>> expected;
  double largest = 0;
  for (const auto& [name, sums, norm] : unsplit.gradients) {
    std::vector<double>& total = expected[name];  // a tied weight comes from each of its parts
    total.resize(sums.size());
    std::ranges::transform(total, sums, total.begin(), std::plus());
    largest = std::max(largest, largest_of(total));
  }
  std::map<std::string, double> norms;
  std::string worst;
  for (const msg::FirstStep& stage : stages) {
    for (auto [name, sums, norm] : stage.gradients) {
      norms[name] = norm;
      const std::vector<double>& right = expected.at(name);
      std::ranges::transform(sums, right, sums.begin(), std::minus());
      const double error = largest_of(sums) / std::max(largest_of(right), least_share * largest);
      if (error > check.most_error) std::tie(check.most_error, worst) = std::tie(error, name);
    }
  }
  for (const auto& [name, norm] : norms) check.norm = std::hypot(check.norm, norm);

  if (!are_all_finite(unsplit)) {
    check.difference =
        "even the unsplit model's are not finite, which shows nothing; profile on real --inputs";
  } else if (!std::ranges::all_of(stages, are_all_finite)) {
    check.difference = "some are not finite";
  } else if (std::abs(check.loss - check.unsplit_loss) > tolerance * std::abs(check.unsplit_loss)) {
    check.difference =
        fmt::format("the loss is {:.7g}, not {:.7g}", check.loss, check.unsplit_loss);
  } else if (check.most_error > tolerance) {
    check.difference =
        fmt::format("that of {} is off by {:.2g} of its size", worst, check.most_error);
  }
  return check;
}

GradientCheck check_first_step(const Scenario& scenario, const ProfileSetup& setup,
                               const std::vector<PlacedStage>& stages, const msg::Train& train,
                               const std::vector<msg::Streamed>& run, Spawner& spawner) {
  const PlacedStage& first = stages.front();
  const Bundle& inputs = *setup.inputs.at(1);
  spawner.run_in(setup.model.python());
  msg::TrainUnsplit request{.device = device_kind(first.place.device),
                            .inputs = inputs.layout,
                            .microbatches = train.shape.microbatches};
  const int layers = setup.model.size();
  const int together = has_room_for_model(scenario, first) ? layers : 1;
  for (int layer = 1; layer <= layers; layer += together)
    request.parts.push_back(setup.model.files({layer, layer + together - 1}));

  spawner.set_up_with({first.place.threads, first.libraries});
  const std::unique_ptr<Worker> worker = spawner.start();
  worker->multiply_timeout(3 * train.shape.stages() * request.microbatches);
  msg::FirstStep unsplit;
  try {
    unsplit = worker->ask(request, inputs.segment.fd());
  } catch (const WorkerFailure& failure) {
    throw Error(std::string("cannot train the unsplit model: ") + failure.what());
  }
  std::vector<msg::FirstStep> own;
  own.reserve(run.size());
  for (const msg::Streamed& stage : run) own.push_back(stage.trained.first);
  GradientCheck check = compare_first_steps(own, unsplit, tolerance_for(scenario, stages));
  const auto is_other_kind = [&](const PlacedStage& stage) {
    return device_kind(stage.place.device) != request.device;
  };
  if (!check.difference.empty() && std::ranges::any_of(stages, is_other_kind))
    check.difference += "; dropout has that effect too, as each kind of device draws other masks";
  return check;
}

}  // namespace shardprof
