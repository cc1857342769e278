#include "orchestrator/commands/profile_setup.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/sweep/first_inputs.hpp"
#include "orchestrator/system/installation.hpp"
#include "orchestrator/system/machine.hpp"

namespace shardprof {
namespace {

LayerRange chosen_layers(const ProfileCommand& command, const LayerFolder& model) {
  const LayerRange layers{command.layer_start, command.layer_end.value_or(model.size())};
  if (std::max(layers.first, layers.last) > model.size()) {
    throw UsageError(fmt::format("there is no layer {}: the model has {} layers",
                                 std::max(layers.first, layers.last), model.size()));
  }
  return layers;
}

msg::Identity identify(const LayerFolder& model, Spawner& spawner) {
  msg::Identify request{.find_dtype = model.manifest.dtype.empty()};
  for (int layer = 1; layer <= model.size(); ++layer) request.files.push_back(model.file(layer));
  msg::Identity identity = spawner.start()->ask(request);
  if (!request.find_dtype) identity.dtype = model.manifest.dtype;
  return identity;
}

/// Makes the inputs, and has `specs` spell their types as LibTorch does.
SharedBundle make_inputs(std::vector<TensorSpec>& specs, int batch_size, Spawner& spawner) {
  for (const TensorSpec& spec : specs) check_tensor_size(spec, batch_size);
  UniqueFd segment;
  BundleLayout layout =
      spawner.start()->ask(msg::MakeInputs{specs, batch_size}, -1, &segment).layout;
  for (std::size_t i = 0; i < specs.size(); ++i) specs[i].dtype = layout.tensors.at(i).dtype;
  return std::make_shared<Bundle>(Bundle{std::move(layout), Segment::adopt(std::move(segment))});
}

/// A model with no weights computes in the type of its input.
std::string dtype_of_inputs(const std::vector<TensorSpec>& specs) {
  const auto found = std::ranges::find_if(
      specs, [](const TensorSpec& spec) { return spec.dtype.find("float") != std::string::npos; });
  return found != specs.end() ? found->dtype : "torch.float32";
}

yaml::Node describe_settings(const ProfileCommand& command, const LayerFolder& model,
                             const msg::Runtime& runtime, const std::string& hash) {
  yaml::Node settings;
  settings.set("device", yaml::text(runtime.device));
  settings.set("threads", yaml::integer(runtime.threads));
  settings.set("warmup_passes", yaml::integer(command.warmup_passes));
  settings.set("iterations", yaml::integer(command.iterations));
  settings.set("spawn", yaml::text(command.spawn == Spawn::fork ? "fork" : "exec"));
  settings.set("model_path",
               yaml::text(fs::weakly_canonical(command.source.file.value_or(model.path)).string()));
  settings.set("model_hash", yaml::text(hash));
  if (command.source.exported.random_weights) settings.set("random_weights", yaml::boolean(true));
  return settings;
}

}  // namespace

ProfileSetup set_up_profile(const ProfileCommand& command, const Results* earlier, Spawner& spawner,
                            Console& console) {
  const msg::Runtime runtime = spawner.start()->ask(msg::DescribeRuntime{command.device});
  ProfileSetup setup{.model = prepare_layers(command.source, spawner, console),
                     .device = runtime.device};
  setup.layers = chosen_layers(command, setup.model);
  const msg::Identity identity = identify(setup.model, spawner);

  FirstInputs first =
      choose_first_inputs(command.shapes, setup.layers.first, setup.model, earlier, identity.dtype);
  setup.input_layer = first.layer;
  setup.inputs = make_inputs(first.inputs.tensors, command.batch_size, spawner);
  setup.description = {
      .model_name = command.model_name,
      .dtype = identity.dtype.empty() ? dtype_of_inputs(first.inputs.tensors) : identity.dtype,
      .batch_size = command.batch_size,
      .layers = setup.model.size(),
      .system = describe_machine(),
      .settings = describe_settings(command, setup.model, runtime, identity.hash),
      .inputs = {{first.layer, first.inputs}}};
  setup.description.system.set("libtorch", yaml::text(runtime.libtorch));
  setup.description.system.set("shardprof", yaml::text(version()));
  return setup;
}

SweepSettings sweep_settings(const ProfileCommand& command) {
  // Each worker costs its channel and its input's segment; the rest is for our own files.
  constexpr std::uint64_t spare_files = 32;
  const std::uint64_t files = std::max(raise_open_file_limit(), spare_files + 2);
  const std::uint64_t available = available_memory_bytes();
  return {.iterations = command.iterations,
          .warmup_passes = command.warmup_passes,
          .budget_bytes = command.memory_budget_bytes.value_or(available / 2),
          .largest_range_bytes = command.memory_budget_bytes.value_or(available),
          .most_workers = (files - spare_files) / 2};
}

}  // namespace shardprof
