// Runs the Python exporter, which turns a model into one file or into layers.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/runtimes.hpp"
#include "common/tensors.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/terminal.hpp"

namespace shardprof {

struct ExportOptions {
  std::string source;
  bool random_weights = false;
  bool trust_remote_code = false;
  std::optional<int> seq_len;
  std::optional<int> batch_size;  // to trace at
  std::string dtype;
  std::vector<TensorSpec> shapes;
  std::string revision;
  std::string inputs_file;  // in place of `shapes`
  std::optional<double> timeout_s;
  bool generation = false;  // it gives a decoder's layers, and not one file
  int context = 0;          // that a decoder must have positions for; it changes no export
  std::string runtime = torchscript_name;
  bool trains = false;          // it is traced in training mode, and keeps which weights are frozen
  int images = 0;               // Each prompt has so many.
  std::string image_size;       // It reads "HEIGHT,WIDTH".
  bool is_accelerated = false;  // It is set only where that may decide the runtime.
  int tensor_parallel = 1;      // The layers are the share of one of so many ranks.

  /// It must follow the choice of the runtime.
  void set_device(const std::string& device) {
    is_accelerated = device != "cpu" && (runtime == auto_runtime_name || runtime == eager_name);
  }
  bool compiles() const { return runtime == aoti_name; }
};

/// The options that shape the model, as the exporter takes them. They leave out its inputs file.
std::vector<std::string> export_flags(const ExportOptions& options);

/// The folder or file on this machine that the source names, such as net.py of net.py:Net.
std::optional<fs::path> source_path(const std::string& source);

/// The source as it reads from any working folder, and under a preset's usual name.
std::string canonical_source(const std::string& source);

/// Whether it is the user's own code or program, and not a library's checkpoint.
bool keeps_own_type(const std::string& source);

/// Whether it is a file that `torch.export` wrote, by its name and for all that its contents show.
bool is_exported_program(const fs::path& file);

/// A hash of the exporter and of the source's own files; empty for `package.module:callable`,
/// whose result may depend on anything.
std::optional<std::string> export_state(const std::string& source);

/// `more_flags` go to the exporter as they are.
void export_model(const ExportOptions& options, const fs::path& output,
                  const std::vector<std::string>& more_flags);

/// For `export`: replaces the file whole. With a file of `sentences`, it writes their tokens too.
void export_to_file(const ExportOptions& options, const std::string& file,
                    const std::string& sentences, Console& console);

/// Runs one of the exporter's modules, and returns what it prints. If it fails, that is the cause.
std::string run_python(const std::string& module, std::vector<std::string> arguments,
                       std::optional<double> timeout_s = {},
                       std::map<std::string, std::string> environment = {});

}  // namespace shardprof
