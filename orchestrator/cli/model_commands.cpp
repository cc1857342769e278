// `export`, `split`, `cache` and `doctor`.

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/cli/commands.hpp"
#include "orchestrator/doctor/checks.hpp"
#include "orchestrator/process/llama_cpp.hpp"
#include "orchestrator/report/model_view.hpp"

namespace shardprof::cli {
namespace {

void add_runtime(CLI::App& app, ExportOptions& options, const std::string& help) {
  app.add_option("--runtime", options.runtime, help)
      ->check(CLI::IsMember({torchscript_name, aoti_name}));
}

std::string parse_image_size(const std::string& text) {
  constexpr int most_pixels = 1 << 14;
  const Texts sides = split(text, text.find(',') == std::string::npos ? 'x' : ',');
  if (sides.empty() || sides.size() > 2)
    throw UsageError("'" + text + "' is not a picture's height and width, such as 480,640");
  return fmt::format("{},{}", parse_count("--image-size", sides.front(), 1, most_pixels),
                     parse_count("--image-size", sides.back(), 1, most_pixels));
}

void report_layers(const Manifest& manifest, const std::string& folder, Console& console) {
  print_result(manifest_table(manifest, stdout_style()));
  for (const std::string& warning : manifest.warnings) console.warning(warning);
  console.note(fmt::format(
      "wrote {} to {}{}", counted(std::ssize(manifest.layers), "layer"), folder,
      manifest.layers.at(0).inputs.empty() ? "; give -s to have them checked against the model"
                                           : ", and checked them against the model"));
}

struct ExportCommand {
  ExportOptions options;
  std::string output;
  std::string text;

  void define(CLI::App& app) {
    app.add_option("source", options.source,
                   "A Hugging Face name or folder, timm:NAME, torchvision:NAME, "
                   "package.module:callable, or a .pt2 file")
        ->required();
    app.add_option("-o,--output", output, "The model's file, or a decoder's folder")
        ->required()
        ->type_name("FILE");
    add_runtime(app, options, "With aoti it writes a torch.export program, or compiled layers");
    add_export_options(app, options);
    add_inputs(app, options.shapes, options.inputs_file, "the model");
    add_count(app, "-b,--batch-size", options.batch_size, 1, limits::batch_size,
              "Batch size to trace at; it matters only if the model bakes it in");
    app.add_option("--text", text,
                   "Sentences, one per line, to tokenise into OUTPUT's name with .inputs.npz")
        ->type_name("FILE")
        ->excludes("--inputs");
    add_timeout(app, options.timeout_s, "Limit on the time that it takes");
    app.add_flag("--generation", options.generation,
                 "Write a decoder's layers with their caches into a folder, for profile -M with -p")
        ->excludes("--seq-len", "--shape-input", "--inputs", "--batch-size", "--text");
    app.add_flag("--train", options.trains,
                 "Trace in training mode, and keep which weights are frozen, for profile --train")
        ->excludes("--generation");
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    catch_signals();
    if (!options.generation) {
      export_to_file(options, output, text, context.console);
      return 0;
    }
    context.console.note("exporting " + options.source);
    report_layers(export_layers_into(output, {.exported = options}, context.console), output,
                  context.console);
    return 0;
  }
};

struct SplitCommand {
  std::string model;
  std::string folder;
  SplitOptions options;
  bool list = false;
  Texts libraries;
  std::optional<double> timeout_s;
  ExportOptions exported;

  void define(CLI::App& app) {
    app.add_option("model", model, "A TorchScript file, or a torch.export program")
        ->required()
        ->type_name("FILE");
    add_runtime(app, exported, "With aoti the layers are compiled, as by default for a .pt2 file");
    app.add_option("-o,--output", folder, "Folder for the layers and manifest.yml")
        ->type_name("DIR");
    app.add_flag("--list", list, "Print the module tree with sizes, and cut nothing");
    add_inputs(app, options.inputs, options.inputs_file, "the model");
    add_split_options(app, options);
    app.add_flag("--train", options.trains,
                 "Cut a scripted model in training mode, for profile --train");
    add_libraries(app, libraries);
    add_timeout(app, timeout_s,
                "Limit on the split, and on a wait for another into the same folder");
  }

  void split_program(Console& console) const {
    ModelSource source{.exported = {.source = model,
                                    .shapes = options.inputs,
                                    .inputs_file = options.inputs_file,
                                    .timeout_s = timeout_s,
                                    .runtime = aoti_name,
                                    .trains = options.trains},
                       .split = options};
    if (!fs::is_regular_file(model)) throw Error("there is no file " + model + "; check the path");
    if (list) {
      print_result(modules_table(list_exported_modules(source.exported), stdout_style()));
      return;
    }
    console.note("splitting " + model);
    report_layers(export_layers_into(folder, source, console), folder, console);
  }

  int run(CLI::App& app, const Context& context) const {
    if (!list && folder.empty()) throw UsageError("split needs -o DIR, or --list");
    catch_signals();
    if (app.count("--runtime") > 0 ? exported.compiles() : is_exported_program(model)) {
      split_program(context.console);
      return 0;
    }
    WorkerOptions workers{.setup = {.libraries = libraries}, .warn = warnings_to(context.console)};
    if (timeout_s) workers.wait_policy.timeout = std::chrono::duration<double>(*timeout_s);
    Spawner spawner(workers);
    if (list) {
      print_result(modules_table(spawner.start()->ask(msg::ListModules{model}), stdout_style()));
      return 0;
    }
    context.console.note("splitting " + model);
    const Manifest manifest =
        split_into(folder, model, options, spawner, told_wait(folder, timeout_s, context.console));
    report_layers(manifest, folder, context.console);
    return 0;
  }
};

struct CacheCommand {
  std::string action;
  std::string matching;

  void define(CLI::App& app) {
    app.add_option("action", action, "List the cached models, or remove them")
        ->check(CLI::IsMember({"list", "clear"}))
        ->default_str("list");
    app.add_option("text", matching, "Only the models with this in their name");
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    std::vector<CacheEntry> entries = cache_entries(matching);
    const bool clears = action == "clear";
    std::erase_if(entries, [&](const CacheEntry& entry) {
      if (!clears || remove_cache_entry(entry)) return false;
      context.console.warning(
          fmt::format("{} is kept, as a run is using it; clear it once that has ended",
                      entry.model.empty() ? entry.folder.string() : entry.model));
      return true;
    });
    if (!clears) print_result(cache_table(entries, stdout_style()));
    context.console.note((clears ? "removed " : "") + cache_summary(entries));
    return 0;
  }
};

struct DoctorCommand {
  std::string device;
  bool selftest = false;
  Texts libraries;
  std::string format = "table";

  void define(CLI::App& app) {
    app.add_option("-d,--device", device, "One that must work, such as cuda");
    app.add_flag("--selftest", selftest,
                 "Also measure a known model on it, and check the time and memory found");
    add_libraries(app, libraries);
    add_llama_cpp(app);
    add_format(app, format, {"table", "json"});
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    catch_signals();
    std::vector<Finding> findings = check_installation(device, libraries);
    if (selftest && !has_failed(findings)) {
      context.console.note("measuring a known model");
      std::ranges::move(run_selftest(device.empty() ? "cpu" : device, libraries),
                        std::back_inserter(findings));
    }
    print_result(format == "json" ? findings_json(findings)
                                  : findings_table(findings, stdout_style()));
    if (selftest)
      context.console.note("to report a fault, send all of this to shardprof's maintainers");
    return has_failed(findings) ? 1 : 0;
  }
};

}  // namespace

void add_inputs(CLI::App& app, std::vector<TensorSpec>& shapes, std::string& file,
                const std::string& of) {
  CLI::Option* typed = add_repeated(
      app, "-s,--shape-input", "SHAPE",
      "Input of " + of + ", without the batch, once per tensor: 3,224,224 or 128:int64",
      [&](const std::string& text) { shapes.push_back(parse_shape(text)); });
  add_flag(app, "--inputs", "FILE",
           "Real inputs in place of -s: a .npz or .npy file, whose first dimension is the batch",
           [&](const std::string& path) { file = fs::absolute(path).lexically_normal(); })
      ->excludes(typed);
}

void add_libraries(CLI::App& app, Texts& libraries) {
  add_repeated(app, "--load-library", "FILE", "Shared library of custom operators; may be repeated",
               [&](const std::string& path) { libraries.push_back(fs::absolute(path).string()); });
}

void add_llama_cpp(CLI::App& app) {
  add_flag(app, "--llama-cpp", "DIR",
           "The folder with llama.cpp's programs, or a checkout or prefix that has one; by default "
           "that on the PATH, or else that of `make llama-cpp`",
           [](const std::string& folder) {
             ::setenv(llama_cpp_variable, folder.c_str(), 1);
             llama_cpp_folder();
           });
}

void add_export_options(CLI::App& app, ExportOptions& options) {
  app.add_flag(
      "--random-weights", options.random_weights,
      "Seeded random weights in place of pretrained ones, so that only the config is needed");
  add_tokens(app, "--seq-len", options.seq_len, 1, "Tokens per sample of a text model");
  app.add_option_function<std::string>(
         "--dtype", [&](const std::string& name) { options.dtype = name == "auto" ? "" : name; },
         "Floating-point type to export in; auto is the type that the checkpoint is stored in")
      ->check(CLI::IsMember({"auto", "float32", "float16", "bfloat16"}))
      ->default_str("auto");
  add_flag(app, "--image-size", "H,W",
           "Height and width of each picture of --images, or of a diffusion model's, in pixels",
           [&](const std::string& text) { options.image_size = parse_image_size(text); });
  app.add_option("--revision", options.revision,
                 "Branch, tag or commit of a model on the Hugging Face hub")
      ->type_name("NAME");
  app.add_flag("--trust-remote-code", options.trust_remote_code,
               "Run the Python code that a hub repository or model folder brings");
}

void add_split_options(CLI::App& app, SplitOptions& options) {
  app.add_option("--granularity", options.granularity,
                 "Cut between blocks, or inside them too; by default block, or a preset's layers")
      ->check(CLI::IsMember({"block", "sublayer"}));
  with_commas(add_repeated(app, "--at", "MODULE,...", "Cut before these modules",
                           [&](const std::string& name) { options.at.push_back(name); }));
}

void add_model_commands(Program& program) {
  program.add<ExportCommand>("export",
                             "Turn a Python model into TorchScript, or a program to compile");
  program.add<SplitCommand>("split", "Cut an exported model into layer files");
  program.add<CacheCommand>("cache", "List or clear the models that profile has cached");
  program.add<DoctorCommand>("doctor", "Check the installation and the machine");
}

}  // namespace shardprof::cli
