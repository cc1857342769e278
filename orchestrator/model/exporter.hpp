// Runs the Python exporter, which turns a model into one TorchScript file.
#pragma once

#include <optional>
#include <string>

#include "common/hasher.hpp"
#include "orchestrator/io/files.hpp"

namespace shardprof {

struct ExportOptions {
  std::string source;
  bool random_weights = false;
  std::optional<int> seq_len;
};

/// Adds all that decides what `export_model` would write.
void hash_export(const ExportOptions& options, Hasher& hasher);

void export_model(const ExportOptions& options, const fs::path& output);

}  // namespace shardprof
