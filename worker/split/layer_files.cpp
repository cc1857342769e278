#include "worker/split/layer_files.hpp"

#include <fstream>
#include <iomanip>
#include <map>

#include "common/error.hpp"
#include "worker/script_file.hpp"
#include "worker/split/owners.hpp"
#include "worker/split/piece.hpp"
#include "worker/weights.hpp"

namespace shardprof {
namespace {

std::string layer_file(std::size_t number) {
  return c10::str("layer_", std::setfill('0'), std::setw(3), number, ".pt");
}

/// Hides a failed write from LibTorch, which would meet it again in a destructor and abort.
class QuietFile : public std::filebuf {
 public:
  int error() const { return error_; }

 protected:
  std::streamsize xsputn(const char* data, std::streamsize size) override {
    if (error_ == 0 && std::filebuf::xsputn(data, size) != size) error_ = errno;
    return size;
  }

 private:
  int error_ = 0;
};

void save(const jit::Module& piece, const std::string& owners, const std::string& path) {
  QuietFile file;
  if (file.open(path, std::ios::out | std::ios::binary) != nullptr) {
    std::ostream stream(&file);
    piece.save(stream, {{owners_record, owners}});
    if (file.error() == 0 && file.close() != nullptr) return;
    if (file.error() != 0) errno = file.error();
  }
  throw os_error("cannot write " + path);
}

SharedWeights weights_by_path(const jit::Module& piece) {
  SharedWeights weights;
  for (const jit::NameValue& attribute : piece.named_attributes()) {
    if (attribute.value.isTensor() && attribute.value.toTensor().has_storage()) {
      weights[attribute.name] = attribute.value.toTensor().storage().nbytes();
    }
  }
  return weights;
}

void drop_unshared_weights(std::vector<LayerInfo>& layers) {
  std::map<std::string, int> holders;
  for (const LayerInfo& layer : layers) {
    for (const auto& [path, bytes] : layer.shared_weights) ++holders[path];
  }
  for (LayerInfo& layer : layers) {
    std::erase_if(layer.shared_weights, [&](const auto& held) { return holders[held.first] == 1; });
  }
}

}  // namespace

std::vector<LayerInfo> write_layers(const FlatModel& model, const std::vector<PlannedLayer>& plan,
                                    const std::filesystem::path& folder) {
  const std::vector<Slice> slices =
      Dataflow(model).slice(c10::fmap(plan, [](const PlannedLayer& layer) { return layer.begin; }));
  std::vector<LayerInfo> layers;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const jit::Module piece = build_piece(model, slices[i]);
    layers.push_back({.file = layer_file(i + 1),
                      .name = plan[i].name,
                      .kind = plan[i].kind,
                      .modules = plan[i].modules,
                      .weights_bytes = weights_bytes({piece}),
                      .shared_weights = weights_by_path(piece),
                      .structure = plan[i].structure});
    save(piece, list_owners(model, slices[i].nodes), folder / layers.back().file);
  }
  drop_unshared_weights(layers);
  return layers;
}

}  // namespace shardprof
