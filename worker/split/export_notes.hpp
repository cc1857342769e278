// What the exporter records beside a model, as an extra file in its archive.
#pragma once

#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

constexpr const char* export_notes_file = "shardprof.json";

struct ExportNotes {
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<std::string> cuts;
  std::int64_t batch_size = 0;  // the only one that the model takes; 0 if it takes any
};

/// Empty text, as from a model saved by other means, gives empty notes.
ExportNotes parse_export_notes(const std::string& text, const std::string& model_path);

}  // namespace shardprof
