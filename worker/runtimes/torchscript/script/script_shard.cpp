#include "worker/runtimes/torchscript/script/script_shard.hpp"

#include <ATen/record_function.h>
#include <map>
#include <set>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/passes/inliner.h>
#include <torch/csrc/jit/runtime/custom_operator.h>
#include <torch/csrc/jit/runtime/graph_executor.h>

#include "common/error.hpp"
#include "common/messages.hpp"
#include "common/text.hpp"
#include "worker/runtimes/torchscript/script/arguments.hpp"
#include "worker/runtimes/torchscript/script/flat_model.hpp"
#include "worker/runtimes/torchscript/script/modes.hpp"
#include "worker/runtimes/torchscript/script/retarget.hpp"
#include "worker/runtimes/torchscript/script/script_file.hpp"
#include "worker/tensors/error_text.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;

/// Of its bytes, because `at::equal` would start threads while memory is being measured.
std::string fingerprint(const c10::IValue& weight) {
  Hasher hasher;
  for (const at::Tensor& part : stored_parts(weight)) {
    hasher.add(c10::str(part.scalar_type(), part.sizes(), part.strides(), part.storage_offset()));
    hasher.add({static_cast<const char*>(part.storage().data()), part.storage().nbytes()});
  }
  return hasher.hex();
}

std::string leaf_of(const std::string& path) { return split(path, '.').back(); }

std::optional<jit::Module> find_holder(jit::Module module, const std::string& path) {
  const std::vector<std::string> names = split(path, '.');
  for (std::size_t i = 0; i + 1 < names.size(); ++i) {
    if (!module.hasattr(names[i]) || !module.attr(names[i]).isModule()) return std::nullopt;
    module = module.attr(names[i]).toModule();
  }
  if (!module.hasattr(names.back()) || module.attr(names.back()).isModule()) return std::nullopt;
  return module;
}

/// Loads layers so that they hold one copy of each weight that they share, even while loading: the
/// earlier ones let go of theirs first, and then get that of the newest.
class TiedLoader {
 public:
  jit::Module load(const msg::LayerFile& file, Weights weights) {
    std::map<std::string, std::string> expected;
    for (const auto& [path, bytes] : file.shared_weights) {
      if (holders_[path].empty()) continue;
      expected[path] = fingerprint(holders_[path].front().attr(leaf_of(path)));
      give(path, c10::IValue());
    }
    jit::Module module = load_script(file.path, weights);
    for (const auto& [path, bytes] : file.shared_weights) {
      const std::optional<jit::Module> holder = find_holder(module, path);
      const c10::IValue weight = holder ? holder->attr(leaf_of(path)) : c10::IValue();
      if (!holder || (expected.contains(path) && expected[path] != fingerprint(weight))) {
        throw Error("the manifest says that " + file.path + " shares the weight " + path +
                    ", but it does not; split the model again");
      }
      give(path, weight);
      holders_[path].push_back(*holder);
    }
    return module;
  }

 private:
  void give(const std::string& path, const c10::IValue& weight) {
    for (const jit::Module& holder : holders_[path])
      holder._ivalue()->setAttr(leaf_of(path), weight);
  }

  std::map<std::string, std::vector<torch::jit::Module>> holders_;  // by the weight's path
};

// Tells the profiler which module calls each operator.
//
// The profiler's own module names are lost when the compiler rewrites an operator, and lack those
// of module lists. So a mark goes before each run of operators from one module. It has a side
// effect, so the compiler leaves it in place, and it shows as an event whose name ends in the
// module's.

c10::Symbol mark_operator() {
  static const jit::RegisterOperators registered({jit::Operator(
      "shardprof::mark(str name) -> ()",
      [](jit::Stack& stack) {
        const std::string name = jit::pop(stack).toStringRef();
        RECORD_USER_SCOPE(name);
      },
      c10::AliasAnalysisKind::CONSERVATIVE)});
  return c10::Symbol::fromQualString("shardprof::mark");
}

void add_marks(const FlatModel& model, jit::Block* block) {
  std::optional<std::string> marked;
  for (jit::Node* node : block->nodes()) {
    for (jit::Block* inner : node->blocks()) {
      add_marks(model, inner);
      marked.reset();
    }
    if (node->kind().is_prim()) continue;
    const auto found = model.owners.find(node);
    const std::string owner = found != model.owners.end() ? true_name(found->second) : "";
    if (std::exchange(marked, owner) == owner) continue;
    const jit::WithInsertPoint here(node);
    jit::Value* name = model.graph->insertConstant(std::string(mark_prefix) + owner);
    model.graph->insertNode(model.graph->create(mark_operator(), {name}, /*num_outputs=*/0));
  }
}

/// A marked copy of `forward`. `listed_owners` is the file's `owners_record`, if it has one.
jit::Method with_module_marks(const jit::Module& module, const std::string& listed_owners) {
  FlatModel model = flatten(module);
  if (!listed_owners.empty()) restore_owners(model, listed_owners);
  add_marks(model, model.graph->block());
  jit::Function* marked = module._ivalue()->compilation_unit()->create_function(
      c10::QualifiedName(*module.type()->name(), "forward_with_marks"), model.graph);
  marked->setSchema(module.get_method("forward").function().getSchema());
  return {module._ivalue(), marked};
}

/// Raising and warning count as side effects to the compiler, but are only checks of arguments.
bool leaves_a_trace(const jit::Node& node) {
  return node.kind() != c10::prim::RaiseException && node.kind() != c10::aten::warn &&
         node.hasSideEffects();
}

/// Its calls must have been inlined.
void warn_of_eval_mode(const jit::Method& method) {
  for_each_node(method.graph()->block(), [](const jit::Node* node) {
    const FixedMode mode = fixed_mode_of(node);
    if (mode.kind == FixedMode::Kind::none || mode.trains) return;
    TORCH_WARN(mode.kind == FixedMode::Kind::dropout ? "a dropout" : "a batch norm",
               " is fixed in eval mode, so its work in training is left out; unless that is meant, "
               "call train() before tracing, or give the Python model with -m");
  });
}

class ScriptShard final : public Shard {
 public:
  ScriptShard(const std::vector<msg::LayerFile>& files, Weights weights) : files_(files) {
    TiedLoader loader;
    for (const msg::LayerFile& file : files) {
      jit::Module& module = modules_.emplace_back(loader.load(file, weights));
      methods_.push_back(module.get_method("forward"));
      set_mode(module, /*trains=*/false);
    }
    if (files[0].cache) cache_.emplace(files);
  }

  c10::IValue forward(c10::IValue value) override {
    for (std::size_t i = 0; i < methods_.size(); ++i) value = forward_layer(i, std::move(value));
    return value;
  }

  c10::IValue forward_layer(std::size_t index, c10::IValue&& input) override {
    // The optimiser would put derivatives of its own in place of those that eager PyTorch runs.
    const jit::GraphOptimizerEnabledGuard optimises(!trains_ && jit::getGraphExecutorOptimize());
    try {
      // The layer can free an input as soon as it is done with it.
      std::vector<c10::IValue> arguments = arguments_for(index, c10::IValue(std::move(input)));
      return methods_[index](std::move(arguments));
    } catch (const std::exception& error) {
      if (methods_.size() == 1) throw;
      throw Error(c10::str("in layer ", files_[index].layer, ", ", cause_of(error)));
    }
  }

  std::vector<TrainedWeight> start_training() override {
    trains_ = true;
    std::vector<TrainedWeight> weights;
    std::set<const c10::TensorImpl*> seen;
    for (std::size_t i = 0; i < modules_.size(); ++i) {
      set_mode(modules_[i], /*trains=*/true);
      warn_of_eval_mode(methods_[i]);
      for (const auto& [name, weight] : modules_[i].named_parameters()) {
        if (!weight.requires_grad() || !seen.insert(weight.unsafeGetTensorImpl()).second) continue;
        const bool is_shared = files_[i].shared_weights.contains(name);
        weights.push_back(
            {is_shared ? name : c10::str(name, " of layer ", files_[i].layer), weight, is_shared});
      }
    }
    return weights;
  }

  /// A decoder's code has only small tables, such as the rotary one, which each layer repeats.
  std::uint64_t weights_bytes() const override {
    if (!cache_) return shardprof::weights_bytes(modules_);
    std::vector<at::Tensor> own;
    for (const jit::Module& module : modules_) {
      for (const at::Tensor& weight : module.parameters()) own.push_back(weight);
      for (const at::Tensor& buffer : module.buffers()) own.push_back(buffer);
    }
    return stored_bytes(own);
  }

  KvCache* cache() override { return cache_ ? &*cache_ : nullptr; }

  void move_to(c10::Device device) override { retarget(modules_, device, methods_); }

  bool has_side_effects() const override {
    bool found = false;
    for (const jit::Method& method : methods_) {
      const std::shared_ptr<jit::Graph> graph = method.graph()->copy();
      jit::Inline(*graph);
      for_each_node(graph->block(), [&](const jit::Node* node) { found |= leaves_a_trace(*node); });
    }
    // Only the cutter can tell which writes reach a buffer, and which lie in branches for training.
    return found || std::ranges::any_of(modules_, [](const jit::Module& module) {
             return !flatten(module).mutated.empty();
           });
  }

  std::vector<at::Tensor> tensors() const override {
    std::vector<at::Tensor> all;
    for (const jit::Module& module : modules_) {
      std::ranges::copy(weights_of(module), std::back_inserter(all));
    }
    return all;
  }

  std::vector<at::Tensor> parameters() const override {
    std::vector<at::Tensor> all;
    for (const jit::Module& module : modules_) {
      for (const at::Tensor& parameter : module.parameters()) all.push_back(parameter);
    }
    return all;
  }

  void mark_modules() override {
    for (std::size_t i = 0; i < modules_.size(); ++i) {
      try {
        methods_[i] = with_module_marks(modules_[i], read_record(files_[i].path, owners_record));
      } catch (const std::exception&) {
        continue;  // its operators then name no module
      }
    }
  }

 private:
  std::vector<c10::IValue> arguments_for(std::size_t layer, const c10::IValue& value) const {
    if (!cache_) return bind_arguments(methods_[layer].function().getSchema(), value);
    std::vector<c10::IValue> arguments = cache_->arguments(layer, value.toTensor().size(0));
    arguments.insert(arguments.begin(), value);
    return arguments;
  }

  std::vector<msg::LayerFile> files_;
  bool trains_ = false;
  std::vector<jit::Module> modules_;
  std::vector<jit::Method> methods_;
  std::optional<FixedCache> cache_;
};

/// Code that hands `value`, of that type, to those parameters as `bind_arguments` does.
std::string spread(const std::string& value, const c10::TypePtr& type, Parameters parameters) {
  if (type->isSubtypeOf(*parameters.at(0).type())) return value;
  const auto tuple = type->cast<c10::TupleType>();
  const bool by_name = type->kind() == c10::TypeKind::DictType;
  std::vector<std::string> items;
  for (const c10::Argument& parameter : parameters) {
    if (tuple ? items.size() == tuple->elements().size() : parameter.default_value().has_value())
      break;
    items.push_back(by_name ? c10::str(value, "['", parameter.name(), "']")
                            : c10::str(value, "[", items.size(), "]"));
  }
  return join(items, ", ");
}

}  // namespace

void join_scripts(const msg::JoinLayers& request) {
  jit::Module stage(c10::QualifiedName("__torch__.Stage"));
  stage.register_attribute("training", c10::BoolType::get(), false);
  TiedLoader loader;
  std::vector<c10::Argument> taken;
  const auto take = [&](const c10::Argument& parameter, const std::string& suffix) {
    taken.emplace_back(parameter.name() + suffix, parameter.type(), std::nullopt,
                       parameter.default_value());
    return taken.back().name();
  };
  std::string body;
  std::string value;
  c10::TypePtr type;
  for (const msg::LayerFile& file : request.files) {
    const jit::Module layer = loader.load(file, Weights::loaded);
    set_mode(layer, /*trains=*/false);
    const std::string name = c10::str("layer_", file.layer);
    stage.register_module(name, layer);
    const c10::FunctionSchema& schema = layer.get_method("forward").function().getSchema();
    const Parameters parameters = Parameters(schema.arguments()).slice(1);
    std::vector<std::string> given;
    if (type) given.push_back(spread(value, type, parameters));
    if (type && file.cache) given.push_back(taken.at(1).name());
    for (std::size_t i = given.size(); i < parameters.size() && (!type || file.cache); ++i)
      given.push_back(take(parameters[i], file.cache && i > 1 ? c10::str("_", file.layer) : ""));
    value = c10::str("out_of_", name);
    type = schema.returns().at(0).type();
    body += c10::str("  ", value, " = self.", name, ".forward(", join(given, ", "), ")\n");
  }
  const auto declared = [](const c10::Argument& parameter) {
    const auto& fallback = parameter.default_value();
    const std::string text = parameter.name() + ": " + parameter.type()->annotation_str();
    return fallback && (fallback->isScalar() || fallback->isNone())
               ? c10::str(text, " = ", *fallback)
               : text;
  };
  stage.define(c10::str("def forward(self, ", join(taken, ", ", declared), "):\n", body,
                        "  return ", value, "\n"));
  stage.save(request.output,
             {{libraries_record, read_record(request.files.at(0).path, libraries_record)}});
}

std::unique_ptr<Shard> load_script_shard(const std::vector<msg::LayerFile>& files,
                                         Weights weights) {
  return std::make_unique<ScriptShard>(files, weights);
}

}  // namespace shardprof
