#include "worker/split/split.hpp"

#include <malloc.h>

#include <filesystem>
#include <fstream>
#include <iomanip>
#include <map>

#include "common/error.hpp"
#include "worker/dtypes.hpp"
#include "worker/error_text.hpp"
#include "worker/script_file.hpp"
#include "worker/split/check.hpp"
#include "worker/split/cuts.hpp"
#include "worker/split/export_notes.hpp"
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

void save(const jit::Module& piece, const std::string& path) {
  QuietFile file;
  if (file.open(path, std::ios::out | std::ios::binary) != nullptr) {
    std::ostream stream(&file);
    piece.save(stream);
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

std::vector<LayerInfo> write_layers(const jit::Module& module, const std::vector<std::string>& at,
                                    const std::filesystem::path& folder) {
  const FlatModel model = flatten(module);
  const Dataflow dataflow(model);
  const std::vector<LayerStart> starts = choose_layers(dataflow.outline(), at);
  const std::vector<Slice> slices =
      dataflow.slice(c10::fmap(starts, [](const LayerStart& start) { return start.step; }));

  std::vector<LayerInfo> layers;
  for (std::size_t i = 0; i < slices.size(); ++i) {
    const jit::Module piece = build_piece(model, slices[i]);
    layers.push_back({.file = layer_file(i + 1),
                      .name = starts[i].name,
                      .weights_bytes = weights_bytes({piece}),
                      .shared_weights = weights_by_path(piece)});
    save(piece, folder / layers.back().file);
  }
  drop_unshared_weights(layers);
  return layers;
}

/// The inputs that were asked for, with what they leave open taken from the model.
std::vector<TensorSpec> complete_inputs(const std::vector<TensorSpec>& asked,
                                        const std::vector<TensorSpec>& recorded,
                                        const std::string& model_dtype) {
  std::vector<TensorSpec> inputs = asked.empty() ? recorded : asked;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    TensorSpec& input = inputs[i];
    const TensorSpec known = i < recorded.size() ? recorded[i] : TensorSpec{};
    if (input.name.empty()) input.name = known.name;
    if (input.limit == 0) input.limit = known.limit;
    if (input.dtype.empty()) input.dtype = known.dtype.empty() ? model_dtype : known.dtype;
    input.dtype = dtype_name(input.dtype.empty() ? at::kFloat : parse_dtype(input.dtype));
  }
  return inputs;
}

struct Written {
  Manifest manifest;
  std::vector<TensorSpec> inputs;
};

Written load_and_cut(const msg::Split& request) {
  jit::ExtraFilesMap extra = {{export_notes_file, ""}};
  const jit::Module module = load_script(request.model, &extra);
  if (!module.find_method("forward")) {
    throw Error(request.model + " has no forward method; trace or script a module that has one");
  }
  const ExportNotes notes = parse_export_notes(extra[export_notes_file], request.model);
  Manifest manifest{.model_name = notes.name, .dtype = weights_dtype(module)};
  if (notes.name.empty()) manifest.model_name = std::filesystem::path(request.model).stem();
  std::vector<TensorSpec> inputs = complete_inputs(request.inputs, notes.inputs, manifest.dtype);
  try {
    manifest.layers =
        write_layers(module, request.at.empty() ? notes.cuts : request.at, request.folder);
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    throw Error(c10::str("cannot split ", request.model, ": ", cause_of(error)));
  }
  return {std::move(manifest), std::move(inputs)};
}

}  // namespace

Manifest split_model(const msg::Split& request) {
  // Left to adapt, glibc moves tensors to its heap, which they fragment by half of a model's size.
  constexpr int own_mapping_bytes = 128 * 1024;
  ::mallopt(M_MMAP_THRESHOLD, own_mapping_bytes);

  // The model is freed before the check loads anything, so that its weights are never held twice.
  auto [manifest, inputs] = load_and_cut(request);
  if (!inputs.empty()) check_layers(request.model, request.folder, inputs, manifest);
  return manifest;
}

}  // namespace shardprof
