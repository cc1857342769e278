// The flags of `export`, `split`, `cache` and `doctor`.
#pragma once

#include "orchestrator/cli/flag_kinds.hpp"

namespace shardprof::cli {

inline CLI::Option* add_shapes(CLI::App& app, std::vector<TensorSpec>& shapes,
                               const std::string& of) {
  return add_repeated(
             app, "-s,--shape-input",
             "Input of " + of + ", without the batch, once per tensor: 3,224,224 or 128:int64",
             [&](const std::string& text) { shapes.push_back(parse_shape(text)); })
      ->type_name("SHAPE");
}

inline void add_inputs(CLI::App& app, std::vector<TensorSpec>& shapes, std::string& file,
                       const std::string& of) {
  CLI::Option* typed = add_shapes(app, shapes, of);
  app.add_option_function<std::string>(
         "--inputs", [&](const std::string& path) { file = fs::absolute(path).lexically_normal(); },
         "Real inputs in place of -s: a .npz or .npy file, whose first dimension is the batch")
      ->type_name("FILE")
      ->excludes(typed);
}

inline void add_libraries(CLI::App& app, Texts& libraries) {
  add_repeated(app, "--load-library", "Shared library of custom operators; may be repeated",
               [&](const std::string& path) { libraries.push_back(fs::absolute(path).string()); })
      ->type_name("FILE");
}

inline void add_export_options(CLI::App& app, ExportOptions& options) {
  app.add_flag("--random-weights", options.random_weights,
               "Seeded random weights in place of pretrained ones");
  add_count(app, "--seq-len", options.seq_len, 1, 1 << 24, "Tokens per sample of a text model");
  app.add_option("--dtype", options.dtype, "Floating-point type to export in")
      ->check(CLI::IsMember({"float32", "float16", "bfloat16"}));
  app.add_flag("--trust-remote-code", options.trust_remote_code,
               "Run the Python code that a hub repository or model folder brings");
}

inline void add_split_options(CLI::App& app, SplitOptions& options) {
  app.add_option("--granularity", options.granularity,
                 "Cut between blocks, or inside them too; by default block, or a preset's layers")
      ->check(CLI::IsMember({"block", "sublayer"}));
  add_repeated(app, "--at", "Cut before these modules",
               [&](const std::string& name) { options.at.push_back(name); })
      ->delimiter(',')
      ->type_name("MODULE,...");
}

inline void define(CLI::App& app, ExportCommand& command) {
  app.add_option("source", command.options.source,
                 "A Hugging Face name or folder, timm:NAME, torchvision:NAME, "
                 "package.module:callable, or a .pt2 file")
      ->required();
  app.add_option("-o,--output", command.output, "The TorchScript file")
      ->required()
      ->type_name("FILE");
  add_export_options(app, command.options);
  add_shapes(app, command.options.shapes, "the model");
  add_count(app, "-b,--batch-size", command.options.batch_size, 1, limits::batch_size,
            "Batch size to trace at; it matters only if the model bakes it in");
  app.add_option("--text", command.text,
                 "Sentences, one per line, to tokenise into OUTPUT's name with .inputs.npz")
      ->type_name("FILE");
}

inline void define(CLI::App& app, SplitCommand& command) {
  app.add_option("model", command.model, "A TorchScript file")->required()->type_name("FILE");
  app.add_option("-o,--output", command.folder, "Folder for the layers and manifest.yml")
      ->type_name("DIR");
  app.add_flag("--list", command.list, "Print the module tree with sizes, and cut nothing");
  add_inputs(app, command.options.inputs, command.options.inputs_file, "the model");
  add_split_options(app, command.options);
  add_libraries(app, command.libraries);
}

inline void define(CLI::App& app, CacheCommand& command) {
  app.add_option_function<std::string>(
         "action", [&](const std::string& action) { command.clear = action == "clear"; },
         "List the cached models, or remove them")
      ->check(CLI::IsMember({"list", "clear"}))
      ->default_str("list");
  app.add_option("text", command.matching, "Only the models with this in their name");
}

inline void define(CLI::App& app, DoctorCommand& command) {
  app.add_option("-d,--device", command.device, "One that must work, such as cuda");
  app.add_flag("--selftest", command.selftest,
               "Also measure a known model on it, and check the time and memory found");
  add_libraries(app, command.libraries);
  add_format(app, command.format, {"table", "json"});
}

inline void finish(CLI::App& /*app*/, SplitCommand& command) {
  if (!command.list && command.folder.empty()) throw UsageError("split needs -o DIR, or --list");
}

}  // namespace shardprof::cli
