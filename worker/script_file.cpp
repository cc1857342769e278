#include "worker/script_file.hpp"

#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include <algorithm>

#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/error_text.hpp"
#include "worker/file_kind.hpp"

namespace shardprof {
namespace {

using Archive = caffe2::serialize::PyTorchStreamReader;

std::unique_ptr<Archive> open_archive(const std::string& path) {
  if (::access(path.c_str(), R_OK) != 0) throw os_error("cannot read " + path);
  try {
    auto archive = std::make_unique<Archive>(path);
    if (archive->hasRecord("constants.pkl")) return archive;
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): explained below
  }
  throw Error(explain_wrong_file(path));
}

std::string explain_failed_load(const std::string& path, const std::exception& error) {
  const std::string cause = cause_of(error);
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
         record.ends_with("serialization_id") || record == "version" || record == ".data/version";
}

}  // namespace

torch::jit::Module load_script(const std::string& path, torch::jit::ExtraFilesMap* extra) {
  open_archive(path);
  torch::jit::ExtraFilesMap none;
  torch::jit::Module module;
  try {
    module = torch::jit::load(path, c10::Device(c10::kCPU), extra != nullptr ? *extra : none);
  } catch (const std::exception& error) {
    throw Error(explain_failed_load(path, error));
  }
  if (!module.find_method("forward")) {
    throw Error(path + " has no forward method; trace or script a module that has one");
  }
  return module;
}

void set_eval_mode(const torch::jit::Module& module) {
  for (torch::jit::Module part : module.modules()) {
    if (part.hasattr("training")) part.setattr("training", false);
  }
}

std::string read_record(const std::string& path, const std::string& name) {
  const std::unique_ptr<Archive> archive = open_archive(path);
  if (!archive->hasRecord("extra/" + name)) return "";
  const auto [data, size] = archive->getRecord("extra/" + name);
  return {static_cast<const char*>(data.get()), size};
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

}  // namespace shardprof
