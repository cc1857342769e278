#include "worker/tied_loader.hpp"

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/script_file.hpp"

namespace shardprof {
namespace {

namespace jit = torch::jit;

/// Of its bytes, because `at::equal` would start threads while memory is being measured.
std::string fingerprint(const at::Tensor& weight) {
  Hasher hasher;
  hasher.add(
      c10::str(weight.scalar_type(), weight.sizes(), weight.strides(), weight.storage_offset()));
  hasher.add({static_cast<const char*>(weight.storage().data()), weight.storage().nbytes()});
  return hasher.hex();
}

std::string leaf_of(const std::string& path) { return split(path, '.').back(); }

std::optional<jit::Module> find_holder(jit::Module module, const std::string& path) {
  const std::vector<std::string> names = split(path, '.');
  for (std::size_t i = 0; i + 1 < names.size(); ++i) {
    if (!module.hasattr(names[i]) || !module.attr(names[i]).isModule()) return std::nullopt;
    module = module.attr(names[i]).toModule();
  }
  if (!module.hasattr(names.back()) || !module.attr(names.back()).isTensor()) return std::nullopt;
  return module;
}

}  // namespace

jit::Module TiedLoader::load(const msg::LayerFile& file) {
  std::map<std::string, std::string> expected;
  for (const auto& [path, bytes] : file.shared_weights) {
    if (holders_[path].empty()) continue;
    expected[path] = fingerprint(holders_[path].front().attr(leaf_of(path)).toTensor());
    give(path, at::Tensor());
  }
  jit::Module module = load_script(file.path);
  for (const auto& [path, bytes] : file.shared_weights) {
    const std::optional<jit::Module> holder = find_holder(module, path);
    const at::Tensor weight = holder ? holder->attr(leaf_of(path)).toTensor() : at::Tensor();
    if (!holder || (expected.contains(path) && expected[path] != fingerprint(weight))) {
      throw Error("the manifest says that " + file.path + " shares the weight " + path +
                  ", but it does not; split the model again");
    }
    give(path, weight);
    holders_[path].push_back(*holder);
  }
  return module;
}

void TiedLoader::give(const std::string& path, const at::Tensor& weight) {
  for (const jit::Module& holder : holders_[path]) holder._ivalue()->setAttr(leaf_of(path), weight);
}

}  // namespace shardprof
