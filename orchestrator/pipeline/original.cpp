#include "orchestrator/pipeline/original.hpp"

#include <fmt/format.h>
#include <fstream>

#include "orchestrator/base/json.hpp"
#include "orchestrator/base/machine.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/compiler.hpp"

namespace shardprof {
namespace {

void write_scratch(const fs::path& file, std::string_view bytes) {
  if (!(std::ofstream(file, std::ios::binary) << bytes).flush())
    throw os_error("cannot write " + file.string());
}

/// Writes the bundle's bytes, and returns where its tensors lie in them.
Json save_bundle(const Bundle& bundle, const fs::path& file) {
  const Mapping memory = bundle.segment.map_read_only();
  write_scratch(file,
                {reinterpret_cast<const char*>(memory.bytes().data()), memory.bytes().size()});
  Json tensors = Json::array();
  for (const TensorLayout& tensor : bundle.layout.table) {
    if (tensor.pickled) throw Error("a sparse or quantised tensor enters or leaves it");
    const StorageLayout& storage = bundle.layout.storages.at(tensor.storage);
    tensors.push_back({{"dtype", tensor.dtype},
                       {"shape", tensor.sizes},
                       {"strides", tensor.strides},
                       {"offset", tensor.offset_elements},
                       {"start", storage.offset_bytes},
                       {"bytes", storage.size_bytes}});
  }
  return tensors;
}

Bundle run_layers(const ProfileSetup& setup, const std::string& pipeline_device, Spawner& spawner) {
  const LayerFolder& model = setup.model;
  // Compiled layers have code only for the device that they have run on.
  const std::string device = model.manifest.is_compiled() ? pipeline_device : "cpu";
  compile_layers(model, device, spawner);
  spawner.run_in(model.python());
  const Bundle& inputs = *setup.inputs.at(1);
  const std::unique_ptr<Worker> worker = spawner.start();
  worker->multiply_timeout(model.size());
  worker->ask(msg::Load{.files = model.files({1, model.size()}),
                        .device = device,
                        .inputs = inputs.layout,
                        .workloads = {Workload{.batch = setup.description.batch_size}}},
              inputs.segment.fd());
  UniqueFd segment;
  msg::Passed passed = worker->ask(msg::Pass{.publish = true}, -1, &segment);
  return {std::move(passed.published.value()), Segment::adopt(std::move(segment))};
}

/// Empty if there is none.
std::string obstacle_to(const ModelSource& original, const LayerFolder& model) {
  if (original.exported.random_weights) return "its weights are random";
  if (!model.manifest.quantisation.empty()) return "the layers only stand in for it";
  // A library may hold the weights twice while it loads them.
  const LayerRange all{1, model.size()};
  const std::uint64_t bytes =
      2 * model.model_weights(all).value_or(ModelWeights{model.weights_bytes(all)}).bytes;
  if (bytes <= available_memory_bytes()) return "";
  return fmt::format("loading it may take {}, and this machine has {} available",
                     format_bytes(static_cast<double>(bytes)),
                     format_bytes(static_cast<double>(available_memory_bytes())));
}

}  // namespace

OriginalCheck check_against_original(ModelSource original, const ProfileSetup& setup,
                                     const PipelineOutputs& outputs, double timeout_s,
                                     Spawner& spawner, Console& console) {
  OriginalCheck check{.obstacle = obstacle_to(original, setup.model)};
  if (!check.obstacle.empty()) return check;
  if (console.style().terminal) console.set_status("comparing with the original model");
  const StagingFolder scratch = StagingFolder::temporary();
  try {
    Json question;
    if (setup.description.generation) {
      question = {{"prompt", outputs.prompts.at(0)}, {"tokens", outputs.tokens.at(0)}};
    } else {
      original = source_with(std::move(original), setup.description.inputs.at(1));
      question = {{"inputs", save_bundle(*setup.inputs.at(1), scratch.path() / "inputs")},
                  {"outputs", save_bundle(run_layers(setup, outputs.device, spawner),
                                          scratch.path() / "outputs")}};
    }
    write_scratch(scratch.path() / "question.json", question.dump());
    original.exported.timeout_s = timeout_s;
    original.exported.tensor_parallel = 1;
    const fs::path answer_file = scratch.path() / "answer.json";
    export_model(original.exported, answer_file,
                 {"--compare=" + scratch.path().string(), "--only-record-warnings"});
    const Json answer = Json::parse(read_file(answer_file));
    check = {answer.value("obstacle", ""), answer.value("difference", "")};
  } catch (const Error& error) {
    check.obstacle = error.what();
  }
  console.clear_status();
  return check;
}

}  // namespace shardprof
