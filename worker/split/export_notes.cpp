#include "worker/split/export_notes.hpp"

#include <nlohmann/json.hpp>

#include "common/error.hpp"

namespace shardprof {
namespace {

TensorSpec parse_input(const nlohmann::json& input) {
  TensorSpec spec{.name = input.value("name", ""),
                  .dtype = input.value("dtype", ""),
                  .dims = {{.size = 1, .per_sample = true}},
                  .limit = input.value("limit", std::int64_t{0})};
  for (const std::int64_t size : input.at("shape").get<Shape>()) spec.dims.push_back({size});
  return spec;
}

}  // namespace

ExportNotes parse_export_notes(const std::string& text, const std::string& model_path) {
  if (text.empty()) return {};
  try {
    const nlohmann::json json = nlohmann::json::parse(text);
    ExportNotes notes{.name = json.value("name", ""),
                      .cuts = json.value("cuts", std::vector<std::string>{}),
                      .batch_size = json.value("batch_size", std::int64_t{0})};
    for (const nlohmann::json& input : json.value("inputs", nlohmann::json::array())) {
      notes.inputs.push_back(parse_input(input));
    }
    return notes;
  } catch (const nlohmann::json::exception& error) {
    throw Error(model_path + " holds a " + export_notes_file + " that cannot be read (" +
                error.what() + "); export the model again");
  }
}

}  // namespace shardprof
