#include "orchestrator/model/gguf_headers.hpp"

#include "common/hasher.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/output_file.hpp"

namespace shardprof {
namespace {

HeaderCopy header_in(const Json& record) {
  HeaderCopy copy{.model = cached_folder(record.at("architecture"),
                                         "(headers and profiles, " +
                                             record.at("config_hash").get<std::string>() + ")"),
                  .quantisation = record.at("quantisation"),
                  .weights_bytes = record.at("weights_bytes"),
                  .parameters = record.at("parameters"),
                  .positions = record.at("positions")};
  copy.path = copy.model.path / (record.at("hash").get<std::string>() + ".gguf");
  return copy;
}

Json copy_header(const NamedGguf& file, Console& console) {
  const StagingFolder staging(file.kept.path / ("partial-" + std::to_string(::getpid())));
  const std::optional<fs::path> held = file.held();
  if (!held && !file.fetch_flags.empty()) console.note("fetching the header of " + file.name());
  const fs::path source = held ? *held : fetch_headers(file, staging.path());
  const fs::path output = staging.path() / "copy";
  LayerFolder layers;
  try {
    layers.manifest = Spawner({.setup = {.llama_cpp = LlamaSettings()}})
                          .start()
                          ->ask(msg::CopyHeader{source, output})
                          .manifest;
  } catch (const WorkerFailure& failure) {
    std::string cause = failure.what();
    const std::string ours = staging.path() / "";
    if (const std::size_t at = cause.find(ours); at != std::string::npos)
      cause.erase(at, ours.size());
    throw Error(cause);
  }
  const Gguf& gguf = layers.manifest.gguf.value();
  Json record{{"architecture", valid_utf8(gguf.architecture)},
              {"config_hash", layers.manifest.config_hash},
              {"hash", gguf.hash},
              {"quantisation", gguf.quantisation},
              {"weights_bytes", layers.weights_bytes({1, layers.size()})},
              {"parameters", gguf.parameters},
              {"positions", layers.manifest.decoder.value().positions}};
  fs::rename(output, header_in(record).path);
  return record;
}

}  // namespace

HeaderCopy header_of(const NamedGguf& file, Console& console) {
  Hasher key;
  for (const GgufPart& part : file.parts) {
    key.add(part.name);
    key.add(part.version + " " + std::to_string(part.bytes));
  }
  const fs::path path = file.kept.path / (key.hex() + ".json");
  Json record = Json::parse(fs::exists(path) ? read_file(path) : "", nullptr, false);
  if (record.is_discarded() || !fs::exists(header_in(record).path)) {
    record = copy_header(file, console);
    OutputFile(path, OutputFile::read_first).replace(json_text(record));
  }
  return header_in(record);
}

}  // namespace shardprof
