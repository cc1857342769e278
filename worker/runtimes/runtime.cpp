#include "worker/runtimes/runtime.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "common/array_file.hpp"

namespace shardprof {
namespace {

const std::string export_the_code =
    "write a function that builds the model and loads its weights, and give that with -m "
    "FILE.py:FUNCTION, or for -M save the model with "
    "torch.jit.trace(model, example).save(FILE)";
const std::string saved_with_pickle =
    "is a state_dict or pickled model from torch.save, not TorchScript; " + export_the_code;
const std::string numpy_arrays =
    "holds NumPy arrays, not a model. For PipeEdge's weights, leave out -M and name the model with "
    "-m; for inputs, use --inputs";

std::string explain_zip(const std::string& path) {
  const std::vector<std::string> names = zip_entry_names(path);
  const auto has = [&](std::string_view ending) {
    return std::ranges::any_of(names, [&](const auto& name) { return name.ends_with(ending); });
  };
  if (names.empty() || has("/constants.pkl")) {
    return "is a truncated or damaged archive; copy or save it again";
  }
  if (has("archive_format") || has("serialized_exported_program.json")) {
    return "is a torch.export program, which is not compiled; under a name that ends in .pt2, give "
           "the file itself to `shardprof profile -M` or to `shardprof split`";
  }
  if (has(".npy")) return numpy_arrays;
  if (has("/data.pkl")) return saved_with_pickle;
  return "is a zip archive, but not TorchScript; unpack it, or " + export_the_code;
}

std::string explain(const std::string& path) {
  if (std::filesystem::is_directory(path)) {
    return "is a folder; give a TorchScript file. `shardprof export` makes one from a model's "
           "folder";
  }
  std::string start(64, '\0');
  start.resize(
      std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start)).gcount());
  if (start.empty()) return "is empty; copy or save it again";
  if (start.starts_with("PK")) return explain_zip(path);
  if (start.starts_with("GGUF"))
    return "is a GGUF file, which needs no splitting; give it to `shardprof profile -M`";
  if (start.starts_with(npy_magic)) return numpy_arrays;
  if (start.starts_with("version https://git-lfs")) return "is a Git LFS pointer; run git lfs pull";
  // A small 64-bit length, then JSON.
  if (start.size() > 8 && start[7] == '\0' && start[8] == '{') {
    return "is a safetensors file, which has weights but no code; give the Hugging Face folder "
           "that "
           "holds it with -m, or " +
           export_the_code;
  }
  if (start.starts_with('\x80')) return saved_with_pickle;
  // Protocol buffers: field 1, the IR version.
  if (start.starts_with('\x08') || path.ends_with(".onnx")) {
    return "is an ONNX model, which shardprof cannot run; it takes TorchScript, torch.export "
           "programs, GGUF files and PyTorch's own models. From the PyTorch model, " +
           export_the_code;
  }
  return "is not TorchScript; " + export_the_code;
}

}  // namespace

std::string explain_wrong_file(const std::string& path) { return path + " " + explain(path); }

}  // namespace shardprof
