#include "worker/runtimes/torchscript/script/script_file.hpp"

#include <algorithm>
#include <caffe2/serialize/inline_container.h>
#include <dlfcn.h>
#include <map>
#include <set>
#include <torch/csrc/jit/api/function_impl.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/runtime/operator.h>
#include <unistd.h>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/runtimes/runtime.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

using Archive = caffe2::serialize::PyTorchStreamReader;

/// Null unless the file is TorchScript.
std::unique_ptr<Archive> try_archive(const std::string& path) {
  try {
    auto archive = std::make_unique<Archive>(path);
    return archive->hasRecord("constants.pkl") ? std::move(archive) : nullptr;
  } catch (const c10::Error&) {
    return nullptr;
  }
}

std::unique_ptr<Archive> open_archive(const std::string& path) {
  if (::access(path.c_str(), R_OK) != 0) throw os_error("cannot read " + path);
  std::unique_ptr<Archive> archive = try_archive(path);
  if (!archive) throw Error(explain_wrong_file(path));
  return archive;
}

std::string explain_failed_load(const std::string& path, const std::exception& error) {
  const std::string cause = cause_of(error);
  if (is_out_of_memory(cause)) return "out of memory for its weights";
  for (const std::string unknown : {"Unknown builtin op: ", "Unknown type name "}) {
    if (!cause.starts_with(unknown)) continue;
    std::string name = split(cause.substr(unknown.size()), ' ')[0];
    name.erase(name.find_last_not_of(".:") + 1);
    return c10::str(path, " uses the unknown operator or class ", name,
                    "; give the library that defines it with --load-library");
  }
  return "cannot load " + path + ": " + cause +
         "; if torch.jit.load fails on it too, save it again, without optimize_for_inference";
}

bool is_incidental(const std::string& record) {
  return record.ends_with(".debug_pkl") || record.ends_with(owners_record) ||
         record.ends_with(libraries_record) || record.ends_with("serialization_id") ||
         record == "version" || record == ".data/version";
}

/// What `value` holds: a C++ object shows its tensors only in the state that it would save.
std::vector<at::Tensor> held_by(const c10::IValue& value) {
  if (value.isCustomClass()) {
    if (auto* get_state = value.toObjectRef().type()->findMethod("__getstate__")) {
      return tensors_in((*get_state)({value}));
    }
  }
  return tensors_in(value);
}

void add_constants(const torch::jit::Module& module, std::vector<at::Tensor>& weights) {
  for (const torch::jit::Method& method : module.get_methods()) {
    for_each_node(method.graph()->block(), [&](torch::jit::Node* node) {
      if (node->kind() != c10::prim::Constant) return;
      for (const at::Tensor& tensor : held_by(toIValue(node->output()).value_or(c10::IValue()))) {
        if (tensor.dim() > 0) weights.push_back(tensor);
      }
    });
  }
}

std::vector<at::Tensor> all_weights(const std::vector<torch::jit::Module>& modules) {
  std::vector<at::Tensor> weights;
  std::set<const void*> objects;  // each shows new copies of its tensors whenever it is asked
  for (const torch::jit::Module& module : modules) {
    for (const torch::jit::Module& part : module.modules()) {
      for (const c10::IValue& slot : part._ivalue()->slots()) {
        if (slot.isModule() || (slot.isObject() && !objects.insert(&slot.toObjectRef()).second))
          continue;
        std::ranges::copy(held_by(slot), std::back_inserter(weights));
      }
      add_constants(part, weights);
    }
  }
  return weights;
}

/// The dense tensors that store it.
std::vector<at::Tensor> parts_of(const at::Tensor& tensor) {
  switch (tensor.layout()) {
    case at::kSparse:
      return {tensor._indices(), tensor._values()};
    case at::kSparseCsr:
    case at::kSparseBsr:
      return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
    case at::kSparseCsc:
    case at::kSparseBsc:
      return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
    case at::kMkldnn:
      return {tensor.to_dense()};
    default:
      return {tensor};
  }
}

/// A storage that several of them view counts once.
std::uint64_t distinct_bytes(const std::vector<at::Tensor>& weights) {
  // Holding each storage keeps its address from passing to a later temporary.
  std::map<const c10::StorageImpl*, c10::Storage> storages;
  for (const at::Tensor& weight : weights) {
    for (const at::Tensor& part : parts_of(weight)) {
      storages.emplace(part.storage().unsafeGetStorageImpl(), part.storage());
    }
  }
  std::uint64_t bytes = 0;
  for (const auto& [address, storage] : storages) bytes += storage.nbytes();
  return bytes;
}

}  // namespace

bool is_script(const std::string& path) { return try_archive(path) != nullptr; }

torch::jit::Module load_script(const std::string& path, Weights weights,
                               torch::jit::ExtraFilesMap* extra) {
  open_archive(path);
  torch::jit::ExtraFilesMap none;
  torch::jit::Module module;
  try {
    module = load_with(weights, path, extra != nullptr ? *extra : none);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(explain_failed_load(path, error));
  }
  if (!module.find_method("forward")) {
    throw Error(path + " has no forward method; trace or script a module that has one");
  }
  return module;
}

void set_mode(const torch::jit::Module& module, bool trains) {
  for (torch::jit::Module part : module.modules()) {
    if (part.hasattr("training")) part.setattr("training", trains);
  }
}

std::string read_record(const std::string& path, const std::string& name) {
  const std::unique_ptr<Archive> archive = open_archive(path);
  if (!archive->hasRecord("extra/" + name)) return "";
  const auto [data, size] = archive->getRecord("extra/" + name);
  return {static_cast<const char*>(data.get()), size};
}

bool load_named_libraries(const std::string& path) {
  bool has_loaded = false;
  for (const std::string& line : split(read_record(path, libraries_record), '\n')) {
    const std::size_t space = line.find(' ');
    if (space == std::string::npos ||
        !torch::jit::getAllOperatorsFor(c10::Symbol::fromQualString(line.substr(0, space)))
             .empty()) {
      continue;
    }
    // If it fails, loading the file says which operator lacks its library.
    has_loaded |= ::dlopen(line.substr(space + 1).c_str(), RTLD_NOW | RTLD_GLOBAL) != nullptr;
  }
  return has_loaded;
}

void hash_script(const std::string& path, Hasher& hasher) {
  const std::unique_ptr<Archive> archive = open_archive(path);
  std::vector<std::string> records = archive->getAllRecords();
  std::erase_if(records, is_incidental);
  std::ranges::sort(records);
  for (const std::string& record : records) {
    try {
      const auto [data, size] = archive->getRecord(record);
      hasher.add(record);
      hasher.add({static_cast<const char*>(data.get()), size});
    } catch (const c10::Error&) {
      throw Error(explain_wrong_file(path));
    }
  }
}

std::vector<at::Tensor> weights_of(const torch::jit::Module& module) {
  return all_weights({module});
}

std::vector<at::Tensor> stored_parts(const c10::IValue& value) {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& tensor : held_by(value))
    std::ranges::copy(parts_of(tensor), std::back_inserter(parts));
  return parts;
}

std::uint64_t stored_bytes(const c10::IValue& value) { return distinct_bytes(held_by(value)); }

std::uint64_t weights_bytes(const std::vector<torch::jit::Module>& modules) {
  return distinct_bytes(all_weights(modules));
}

msg::WeightTypes weight_types(const torch::jit::Module& module) {
  using Counts = std::map<c10::ScalarType, std::uint64_t>;
  Counts floating;
  Counts quantised;
  std::int64_t int8_lead = 0;  // in elements, over those of other types
  for (const at::Tensor& weight : weights_of(module)) {
    if (weight.is_floating_point()) floating[weight.scalar_type()] += describe(weight).bytes;
    if (weight.is_quantized()) quantised[weight.scalar_type()] += describe(weight).bytes;
    int8_lead += weight.scalar_type() == at::kChar ? weight.numel() : -weight.numel();
  }
  // Some libraries keep quantised weights as plain integers, beside their scales.
  if (int8_lead > 0) quantised.try_emplace(at::kChar, 0);
  const auto commonest = [](const Counts& bytes) {
    const auto most = std::ranges::max_element(bytes, {}, &Counts::value_type::second);
    return most == bytes.end() ? "" : dtype_name(most->first);
  };
  return {commonest(floating), commonest(quantised)};
}

}  // namespace shardprof
