#include "worker/runtimes/torchscript/split/layer_files.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/grad_mode.h>
#include <algorithm>
#include <iomanip>
#include <map>
#include <set>
#include <torch/csrc/jit/api/compilation_unit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "common/error.hpp"
#include "worker/runtimes/runtime.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/runtimes/torchscript/script/script_shard.hpp"
#include "worker/runtimes/torchscript/split/dataflow.hpp"
#include "worker/tensors/digest.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

// Turns a slice of a flat model into a module that stands alone.

namespace prim = c10::prim;
using Values = std::vector<jit::Value*>;

std::shared_ptr<jit::Graph> copy_graph(const FlatModel& model, const Slice& slice) {
  auto graph = std::make_shared<jit::Graph>();
  std::unordered_map<const jit::Value*, jit::Value*> copies;
  const auto copy_of = [&](const jit::Value* value) { return copies.at(value); };
  copies[model.graph->inputs().front()] = graph->addInput("self");
  for (jit::Value* input : slice.inputs) {
    const std::string name =
        slice.first ? input->debugNameBase() : c10::str("input_", graph->inputs().size());
    copies[input] = graph->addInput(name)->setType(c10::unshapedType(input->type()));
  }
  for (jit::Node* node : slice.nodes) {
    jit::Node* copy = graph->insertNode(graph->createClone(node, copy_of));
    for (jit::Value* output : node->outputs()) copies[output] = copy->output(output->offset());
  }

  const Values outputs = c10::fmap(slice.outputs, copy_of);
  // A lone list or dict would be taken for a set of arguments, so only a tensor goes bare.
  const bool bare =
      slice.last || (outputs.size() == 1 && outputs[0]->type()->cast<c10::TensorType>());
  graph->registerOutput(bare ? outputs[0]
                             : graph->insertNode(graph->createTuple(outputs))->output());
  return graph;
}

c10::FunctionSchema schema_of(const FlatModel& model, const Slice& slice, const jit::Graph& graph) {
  std::vector<c10::Argument> arguments;
  for (const jit::Value* input : graph.inputs()) {
    arguments.emplace_back(input->debugNameBase(), input->type());
  }
  if (slice.first) {  // keeps the default values
    const auto& declared = model.module.get_method("forward").function().getSchema().arguments();
    std::ranges::copy(c10::ArrayRef(declared).slice(1), arguments.begin() + 1);
  }
  const c10::Argument result("", c10::unshapedType(graph.outputs().front()->type()));
  return {"forward", "", std::move(arguments), {result}};
}

/// A use of a module other than to read or set an attribute, such as handing it to prim::fork.
const jit::Node* opaque_use(const Values& module) {
  for (const jit::Value* value : module) {
    for (const jit::Use& use : value->uses()) {
      const c10::Symbol kind = use.user->kind();
      if (use.offset > 0 || (kind != prim::GetAttr && kind != prim::SetAttr)) return use.user;
    }
  }
  return nullptr;
}

/// Builds a tree of modules with no code, shaped like the model's but with only what a graph uses.
class Pruner {
 public:
  explicit Pruner(const FlatModel& model) : mutated_(model.mutated) {}

  /// `uses` stand for `source` in the graph, and take the type of the result.
  jit::Module prune(const jit::Module& source, const Values& uses) {
    const std::string class_name = parts_ == 0 ? "Layer" : c10::str("Part", parts_);
    ++parts_;
    jit::Module target(c10::QualifiedName("__torch__." + class_name), unit_);
    target.register_attribute("training", c10::BoolType::get(), false);

    std::map<std::size_t, std::vector<jit::Node*>> accesses;  // by slot, to keep the model's order
    for (jit::Value* value : uses) {
      value->setType(target.type());
      for (const jit::Use& use : value->uses()) {
        accesses[source.type()->getAttributeSlot(use.user->s(c10::attr::name))].push_back(use.user);
      }
    }
    for (const auto& [slot, nodes] : accesses) keep(source, slot, nodes, target);
    return target;
  }

 private:
  void keep(const jit::Module& source, std::size_t slot, const std::vector<jit::Node*>& accesses,
            jit::Module& target) {
    const c10::ClassType& type = *source.type();
    const std::string& name = type.getAttributeName(slot);
    const c10::IValue value = source.attr(name);
    Values reads;
    for (jit::Node* node : accesses) {
      if (node->kind() == prim::GetAttr) reads.push_back(node->output());
    }
    const bool assigned = reads.size() < accesses.size();
    if (value.isModule() && !assigned && opaque_use(reads) == nullptr) {
      target.register_module(name, prune(value.toModule(), reads));
      return;
    }
    target.register_attribute(name, assigned ? type.getAttribute(slot) : reads.front()->type(),
                              value.isTensor() ? compact(value.toTensor()) : value,
                              type.is_parameter(slot), type.is_buffer(slot));
  }

  /// Saving a view writes its whole storage. One that changes must go on sharing it, though.
  at::Tensor compact(const at::Tensor& tensor) const {
    const auto shares = [&](const MutatedAttribute& other) {
      return other.value.isTensor() && other.value.toTensor().is_alias_of(tensor);
    };
    if (!tensor.has_storage() || tensor.storage().nbytes() <= tensor.nbytes() ||
        std::ranges::any_of(mutated_, shares)) {
      return tensor;
    }
    return tensor.detach().clone().requires_grad_(tensor.requires_grad());
  }

  std::shared_ptr<jit::CompilationUnit> unit_ = std::make_shared<jit::CompilationUnit>();
  const std::vector<MutatedAttribute>& mutated_;
  int parts_ = 0;
};

/// It holds the attributes that the slice uses and no others, by their paths in the model.
jit::Module build_piece(const FlatModel& model, const Slice& slice) {
  const std::shared_ptr<jit::Graph> graph = copy_graph(model, slice);
  const Values self = {graph->inputs().front()};
  if (const jit::Node* user = opaque_use(self)) {
    throw Error(c10::str("forward hands the whole model to ", user->kind().toQualString(),
                         ", so no layer could do without it; move that code into a submodule"));
  }
  jit::Module piece = Pruner(model).prune(model.module, self);
  jit::Function* forward = piece._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*piece.type()->name(), "forward"), graph);
  forward->setSchema(schema_of(model, slice, *graph));
  piece.type()->addMethod(forward);
  return piece;
}

std::string layer_file(std::size_t number) {
  return c10::str("layer_", std::setfill('0'), std::setw(3), number, ".pt");
}

SharedWeights weights_by_path(const jit::Module& piece) {
  SharedWeights weights;
  for (const jit::NameValue& attribute : piece.named_attributes()) {
    const c10::IValue& value = attribute.value;
    if (value.isModule() || stored_parts(value).empty()) continue;
    weights[attribute.name] = stored_bytes(value);
  }
  return weights;
}

void note_references(LayerInfo& layer, const jit::Module& piece) {
  std::set<std::string> files;
  for (const Reference& reference : references_of(piece)) {
    layer.referenced_bytes += reference.bytes();
    for (const auto& [file, key] : reference.pieces) files.insert(file);
  }
  layer.checkpoint_files.assign(files.begin(), files.end());
}

// These count the weights as the user's model has them. Each layer's `shared_weights` must still
// list all its weights.

ModelWeights& model_weights_of(LayerInfo& layer) {
  if (!layer.model_weights) layer.model_weights = {layer.weights_bytes};
  return *layer.model_weights;
}

void count_quantised_weights(std::vector<LayerInfo>& layers, const QuantisedBytes& quantised) {
  for (LayerInfo& layer : layers) {
    for (const auto& [path, bytes] : layer.shared_weights) {
      if (!quantised.contains(path)) continue;
      ModelWeights& weights = model_weights_of(layer);
      weights.bytes = weights.bytes + quantised.at(path) - bytes;
      weights.shared[path] = quantised.at(path);
    }
  }
}

/// A parameter that no layer reads belongs to the layer whose modules include it.
void count_unused_weights(std::vector<LayerInfo>& layers, const jit::Module& module,
                          const QuantisedBytes& quantised) {
  std::set<std::string> read;
  std::multiset<std::uint64_t> constants_bytes;
  for (const LayerInfo& layer : layers) {
    for (const auto& [path, bytes] : layer.shared_weights) {
      if (read.insert(path).second && is_made_up(path)) constants_bytes.insert(bytes);
    }
  }
  const auto memory_of = [](const at::Tensor& tensor) -> const void* {
    if (!tensor.has_storage()) return tensor.unsafeGetTensorImpl();
    return tensor.storage().unsafeGetStorageImpl();
  };
  std::set<const void*> counted;
  for (const jit::NameValue& attribute : module.named_attributes()) {
    if (attribute.value.isTensor() && read.contains(attribute.name))
      counted.insert(memory_of(attribute.value.toTensor()));
  }
  for (const auto& [path, tensor] : module.named_parameters()) {
    if (!tensor.defined() || !counted.insert(memory_of(tensor)).second) continue;
    const std::uint64_t held_bytes = stored_bytes(tensor);
    // A trace makes a constant of a parameter that the model reads through `.data`.
    if (const auto twin = constants_bytes.find(held_bytes); twin != constants_bytes.end()) {
      constants_bytes.erase(twin);
      continue;
    }
    const auto is_within = [name = path + "."](const std::string& held) {
      return name.starts_with(held + ".");
    };
    const auto holder = std::ranges::find_if(layers, [&](const LayerInfo& layer) {
      return layer.structure && std::ranges::any_of(layer.structure->holds, is_within);
    });
    const std::uint64_t bytes = quantised.contains(path) ? quantised.at(path) : held_bytes;
    ModelWeights& weights = model_weights_of(holder != layers.end() ? *holder : layers.front());
    weights.bytes += bytes;
    weights.unused_bytes += bytes;
  }
}

void drop_unshared_weights(std::vector<LayerInfo>& layers) {
  std::map<std::string, int> holders;
  for (const LayerInfo& layer : layers) {
    for (const auto& [path, bytes] : layer.shared_weights) ++holders[path];
  }
  for (LayerInfo& layer : layers) {
    const auto is_unshared = [&](const auto& held) { return holders[held.first] == 1; };
    std::erase_if(layer.shared_weights, is_unshared);
    if (layer.model_weights) std::erase_if(layer.model_weights->shared, is_unshared);
  }
}

}  // namespace

std::vector<LayerInfo> write_layers(const FlatModel& model, const std::vector<PlannedLayer>& plan,
                                    const std::string& libraries, const QuantisedBytes& quantised,
                                    const std::filesystem::path& folder) {
  const std::vector<Slice> slices =
      Dataflow(model).slice(c10::fmap(plan, [](const PlannedLayer& layer) { return layer.begin; }));
  std::vector<LayerInfo> layers;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const jit::Module piece = build_piece(model, slices[i]);
    layers.push_back({.file = layer_file(i + 1),
                      .name = plan[i].name,
                      .heaviest_module = plan[i].heaviest_module,
                      .kind = plan[i].kind,
                      .modules = plan[i].modules,
                      .weights_bytes = weights_bytes({piece}),
                      .shared_weights = weights_by_path(piece),
                      .structure = plan[i].structure});
    jit::ExtraFilesMap records{{owners_record, list_owners(model, slices[i].nodes)}};
    if (!libraries.empty()) records[libraries_record] = libraries;
    note_references(layers.back(), piece);
    save_script(piece, records, folder / layers.back().file);
  }
  count_quantised_weights(layers, quantised);
  count_unused_weights(layers, model.module, quantised);
  drop_unshared_weights(layers);
  return layers;
}

namespace {

/// One batch on its way through the model.
struct Run {
  std::int64_t batch_size = 0;
  c10::IValue value;
  at::Tensor random_state;  // so that the layers draw the numbers that the model drew
};

/// Whichever device its code names.
std::unique_ptr<Shard> load_on_cpu(const std::string& path, Weights weights, bool trains) {
  std::unique_ptr<Shard> shard = load_script_shard({{.path = path}}, weights);
  shard->move_to(c10::kCPU);
  if (trains) shard->start_training();
  return shard;
}

Run start_run(const ModelInputs& inputs, std::int64_t batch_size) {
  return {batch_size, c10::ivalue::Tuple::create(inputs.at(batch_size)),
          at::detail::createCPUGenerator(batch_size).get_state()};
}

void advance(Run& run, Shard& shard, const std::string& what) {
  const std::string given = to_string(describe_tensors(run.value));
  at::Generator random = at::detail::getDefaultCPUGenerator();
  random.set_state(run.random_state);
  try {
    run.value = shard.forward(std::move(run.value));
  } catch (const std::exception& error) {
    throw Error(c10::str(what, " fails on ", given, ": ", cause_of(error)));
  }
  run.random_state = random.get_state();
}

/// A size that changes other than in proportion to the batch is recorded as it first was. With one
/// run to go by, the batch is a first dimension that equals the batch size.
std::vector<TensorSpec> specs_of(const std::vector<Run>& runs) {
  const std::int64_t batch_size = runs.front().batch_size;
  const std::vector<TensorInfo> small = describe_tensors(runs.front().value);
  const std::vector<TensorInfo> large = describe_tensors(runs.back().value);
  std::vector<TensorSpec> specs;
  for (std::size_t i = 0; i < small.size(); ++i) {
    TensorSpec& spec = specs.emplace_back(TensorSpec{.dtype = small[i].dtype});
    const Shape& sizes = small[i].sizes;
    const bool comparable = large.size() == small.size() && large[i].sizes.size() == sizes.size();
    for (std::size_t d = 0; d < sizes.size(); ++d) {
      const bool grows =
          runs.size() == 1
              ? d == 0 && sizes[d] == batch_size
              : comparable && sizes[d] > 0 && sizes[d] % batch_size == 0 &&
                    sizes[d] * runs.back().batch_size == large[i].sizes[d] * batch_size;
      spec.dims.push_back(grows ? Dim::batch(sizes[d] / batch_size) : Dim{sizes[d]});
    }
  }
  return specs;
}

/// Of the layer that is about to be given `value`.
void note_what_enters(Structure& layer, const c10::IValue& value,
                      const std::vector<at::Tensor>& model_inputs) {
  layer.takes_several = value.isTuple() && value.toTupleRef().size() > 1;
  for (const at::Tensor& tensor : tensors_in(value)) {
    const auto is_it = [&](const at::Tensor& input) { return input.is_same(tensor); };
    layer.takes_model_input |= std::ranges::any_of(model_inputs, is_it);
    layer.takes_strided |= tensor.layout() == c10::kStrided && !tensor.is_contiguous();
  }
}

std::vector<Digest> run_whole(const std::string& model_path, Weights weights, bool trains,
                              const ModelInputs& inputs,
                              const std::vector<std::int64_t>& batch_sizes) {
  const std::unique_ptr<Shard> model = load_on_cpu(model_path, weights, trains);
  return c10::fmap(batch_sizes, [&](std::int64_t batch_size) {
    Run run = start_run(inputs, batch_size);
    advance(run, *model, model_path);
    return digest_of(run.value);
  });
}

}  // namespace

void check_layers(const std::string& model_path, const std::string& folder, Weights weights,
                  const ModelInputs& inputs, const std::vector<std::int64_t>& batch_sizes,
                  Manifest& manifest) {
  const at::NoGradGuard no_autograd;
  // Each graph runs only twice, so profiling and optimising it would not pay.
  const torch::jit::GraphOptimizerEnabledGuard plain_execution(false);
  const std::vector<Digest> whole =
      run_whole(model_path, weights, manifest.trains, inputs, batch_sizes);

  const std::string fix = "; cut elsewhere with --at, and report this as a fault in shardprof";
  std::vector<Run> chain =
      c10::fmap(batch_sizes, [&](std::int64_t size) { return start_run(inputs, size); });
  std::vector<TensorSpec> specs = inputs.specs();
  const std::vector<at::Tensor> model_inputs = tensors_in(chain.back().value);
  for (LayerInfo& layer : manifest.layers) {
    if (layer.structure && &layer != manifest.layers.data()) {
      note_what_enters(*layer.structure, chain.back().value, model_inputs);
    }
    try {
      const auto shard =
          load_on_cpu(std::filesystem::path(folder) / layer.file, weights, manifest.trains);
      for (Run& run : chain) {
        advance(run, *shard, c10::str("the layer ", layer.name, " of ", model_path));
      }
    } catch (const Error& error) {
      throw Error(error.what() + fix);
    }
    layer.inputs = std::exchange(specs, specs_of(chain));
    layer.outputs = specs;
  }
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const std::string gap = difference(digest_of(chain[i].value), whole[i]);
    if (gap.empty()) continue;
    throw Error(c10::str("the layers of ", model_path, " do not match the model at batch size ",
                         chain[i].batch_size, ": ", gap, fix));
  }
}

}  // namespace shardprof
