#include "worker/runtimes/aoti/package_file.hpp"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <fstream>
#include <nlohmann/json.hpp>

#include "common/array_file.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/tensors/references.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

namespace fs = std::filesystem;

constexpr const char* description_record = "shardprof/layer.json";
constexpr const char* target_record = "shardprof/target";
constexpr const char* weights_folder = "shardprof/weights/";
constexpr const char* package_folder = "data/aotinductor/model/";

LayerGraph parse_graph(const std::string& text) {
  const nlohmann::json json = nlohmann::json::parse(text);
  LayerGraph graph{.key = fs::path(json.at("graph").get<std::string>()).filename(),
                   .passed = json.at("passed"),
                   .changes_weights = json.at("changes_weights"),
                   .trained = json.value("trained", std::vector<std::string>())};
  for (const nlohmann::json& entry : json.at("arguments")) {
    LayerGraph::Argument& argument = graph.arguments.emplace_back(LayerGraph::Argument{
        .type = parse_dtype(entry.at("dtype")), .channels_last = entry.at("channels_last")});
    for (const nlohmann::json& size : entry.at("shape"))
      argument.shape.push_back(size.is_string() ? size.get<std::string>() : size.dump());
  }
  for (const nlohmann::json& entry : json.at("weights")) {
    graph.weights.push_back(
        {entry.at("name"), parse_dtype(entry.at("dtype")), entry.at("shape"), entry.at("strides")});
  }
  return graph;
}

Error damaged(const std::string& path) {
  return Error{path + " is a truncated or damaged archive; copy or save it again"};
}

}  // namespace

bool PackageFile::is_one(const std::string& path) {
  return std::ranges::any_of(zip_entry_names(path), [](const std::string& name) {
    return name.ends_with(description_record) ||
           name.find("/data/aotinductor/") != std::string::npos;
  });
}

PackageFile::PackageFile(const std::string& path) : path_(path) {
  try {
    archive_ = std::make_unique<caffe2::serialize::PyTorchStreamReader>(path);
    records_ = archive_->getAllRecords();
    std::ranges::sort(records_);
    if (archive_->hasRecord(description_record)) graph_ = parse_graph(read(description_record));
  } catch (const std::exception&) {
    throw damaged(path);
  }
}

at::Tensor PackageFile::read_bytes(const std::string& record) const {
  if (!archive_->hasRecord(record)) throw damaged(path_);
  at::Tensor bytes =
      at::empty({static_cast<std::int64_t>(archive_->getRecordSize(record))}, at::kByte);
  try {
    if (bytes.numel() > 0) archive_->getRecord(record, bytes.data_ptr(), bytes.nbytes());
  } catch (const c10::Error&) {
    throw damaged(path_);
  }
  return bytes;
}

std::string PackageFile::read(const std::string& record) const {
  const at::Tensor bytes = read_bytes(record);
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

at::Tensor PackageFile::with_values(at::Tensor bytes) const {
  const std::optional<Reference> reference = reference_in(bytes);
  return reference ? Checkpoint(path_, {*reference}).read(*reference) : std::move(bytes);
}

void PackageFile::hash(Hasher& hasher) const {
  for (const std::string& record : records_) {
    const bool decides = graph_ ? record == description_record || record.starts_with(weights_folder)
                                : record.starts_with("data/");
    if (!decides) continue;
    const at::Tensor bytes = read_bytes(record);
    hasher.add({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
  }
}

std::vector<at::Tensor> PackageFile::read_weights(
    const std::function<at::Tensor(const std::string&)>& known) const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, type, sizes, strides] : graph_.value().weights) {
    at::Tensor tensor = known(name);
    if (!tensor.defined()) {
      const at::Tensor stored = with_values(read_bytes(c10::str(weights_folder, tensors.size())));
      if (stored.nbytes() != c10::multiply_integers(sizes) * at::elementSize(type))
        throw damaged(path_);
      tensor = at::empty({0}, type).set_(stored.storage(), 0, sizes, strides);
    }
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

void PackageFile::copy_to(const std::string& output) const {
  caffe2::serialize::PyTorchStreamWriter writer(output);
  for (const std::string& record : records_) {
    if (record.starts_with(".data/") || record == "byteorder") continue;  // it writes its own
    const at::Tensor bytes = with_values(read_bytes(record));
    writer.writeRecord(record, bytes.const_data_ptr(), bytes.nbytes());
  }
  writer.writeEndOfFile();
}

std::map<std::string, std::string> PackageFile::metadata() const {
  for (const std::string& record : records_) {
    if (record.starts_with(package_folder) && record.ends_with("wrapper_metadata.json"))
      return nlohmann::json::parse(read(record));
  }
  throw Error(path_ +
              " has no compiled model with the name `model`; write it with "
              "torch._inductor.aoti_compile_and_package");
}

bool PackageFile::is_for_cpu() const { return metadata()["AOTI_DEVICE_KEY"] == "cpu"; }

std::string PackageFile::obstacle_on(const Target& target) const {
  if (!graph_) return target.obstacle_to(metadata());
  if (!archive_->hasRecord(target_record)) return "it has not been compiled for " + target.text;
  return target.obstacle_to({{"shardprof_target", read(target_record)}});
}

fs::path PackageFile::folder_for(const Target& target) const {
  if (graph_) return target.folder() / graph_->key;
  // The writer derives this from the checksums of all the records.
  return target.folder() / hash_of(archive_->serializationId() + join(records_, " "));
}

bool PackageFile::is_compiled_for(const Target& target) const {
  return (graph_ && fs::exists(folder_for(target))) || obstacle_on(target).empty();
}

fs::path PackageFile::unpacked_for(const Target& target) const {
  if (!is_compiled_for(target))
    throw Error(c10::str(path_, " cannot run here, as ", obstacle_on(target), "; compile it here"));
  fs::path folder = folder_for(target);
  if (fs::exists(folder)) return folder;
  const fs::path draft = c10::str(folder.string(), ".", ::getpid());
  for (const std::string& record : records_) {
    if (!record.starts_with(package_folder) || record.ends_with(".cpp")) continue;
    fs::create_directories(draft / package_folder);
    const fs::path file = draft / package_folder / fs::path(record).filename();
    if (!(std::ofstream(file, std::ios::binary) << read(record) << std::flush))
      throw os_error("cannot write " + file.string());
  }
  std::error_code another_was_quicker;
  fs::rename(draft, folder, another_was_quicker);
  fs::remove_all(draft);
  return folder;
}

}  // namespace shardprof
