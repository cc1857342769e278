#include "worker/script_file.hpp"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include <algorithm>

#include "common/error.hpp"
#include "worker/error_text.hpp"

namespace shardprof {
namespace {

using Archive = caffe2::serialize::PyTorchStreamReader;

std::unique_ptr<Archive> open_archive(const std::string& path) {
  if (::access(path.c_str(), R_OK) != 0) throw os_error("cannot read " + path);
  try {
    auto archive = std::make_unique<Archive>(path);
    if (archive->hasRecord("constants.pkl")) return archive;
  } catch (const c10::Error&) {
    throw Error(path + " is not a whole TorchScript file; save the model with torch.jit.save");
  }
  throw Error(path + " was saved with torch.save; trace or script it and use torch.jit.save");
}

bool varies_between_saves(const std::string& record) {
  return record.ends_with(".debug_pkl") || record.ends_with("serialization_id") ||
         record == "version" || record == ".data/version";
}

}  // namespace

torch::jit::Module load_script(const std::string& path, torch::jit::ExtraFilesMap* extra) {
  open_archive(path);
  torch::jit::ExtraFilesMap none;
  try {
    return torch::jit::load(path, c10::Device(c10::kCPU), extra != nullptr ? *extra : none);
  } catch (const std::exception& error) {
    throw Error("cannot load " + path + ": " + cause_of(error));
  }
}

void set_eval_mode(const torch::jit::Module& module) {
  for (torch::jit::Module part : module.modules()) {
    if (part.hasattr("training")) part.setattr("training", false);
  }
}

void hash_script(const std::string& path, Hasher& hasher) {
  const std::unique_ptr<Archive> archive = open_archive(path);
  std::vector<std::string> records = archive->getAllRecords();
  std::erase_if(records, varies_between_saves);
  std::ranges::sort(records);
  for (const std::string& record : records) {
    const auto [data, size] = archive->getRecord(record);
    hasher.add(record);
    hasher.add({static_cast<const char*>(data.get()), size});
  }
}

}  // namespace shardprof
