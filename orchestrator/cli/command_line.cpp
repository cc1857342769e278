// The one source of the commands' flags and help. It is one file because CLI11 is slow to compile.
#include "orchestrator/cli/command_line.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/cli/apply_config.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {
namespace {

using Texts = std::vector<std::string>;

constexpr const char* default_model = "google/vit-base-patch16-224";

/// In decimal: CLI11's own conversion would read 010 as eight.
int parse_count(const std::string& flags, const std::string& text, int least, int most) {
  const std::optional<std::int64_t> value = parse_integer(text);
  if (!value || *value < least || *value > most) {
    throw CLI::ValidationError(flags, "'" + text + "' is not a whole number from " +
                                          std::to_string(least) + " to " + std::to_string(most));
  }
  return static_cast<int>(*value);
}

template <typename Target>
CLI::Option* add_count(CLI::App& app, const std::string& flags, Target& target, int least, int most,
                       const std::string& help) {
  const auto assign = [&target, flags, least, most](const std::string& text) {
    target = parse_count(flags, text, least, most);
  };
  CLI::Option* option = app.add_option_function<std::string>(flags, assign, help)->type_name("N");
  if constexpr (std::is_same_v<Target, int>) {
    if (target >= least) option->default_str(std::to_string(target));
  }
  return option;
}

template <typename Target>
CLI::Option* add_seconds(CLI::App& app, const std::string& flag, Target& target,
                         const std::string& help) {
  const auto assign = [&target, flag](const std::string& text) {
    target = parse_number(text).value_or(0);
    if (target <= 0) throw UsageError(flag + " takes seconds above 0, not " + text);
  };
  return app.add_option_function<std::string>(flag, assign, help)->type_name("SECONDS");
}

void add_size(CLI::App& app, const std::string& flag, std::optional<std::uint64_t>& target,
              const std::string& help) {
  app.add_option_function<std::string>(
         flag, [&](const std::string& text) { target = parse_size(text); }, help)
      ->type_name("SIZE");
}

/// An option that may be repeated, with one value each time.
CLI::Option* add_repeated(CLI::App& app, const std::string& flags, const std::string& help,
                          const std::function<void(const std::string&)>& take) {
  return app
      .add_option_function<Texts>(
          flags, [take](const Texts& values) { std::ranges::for_each(values, take); }, help)
      ->allow_extra_args(false)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

CLI::Option* add_shapes(CLI::App& app, std::vector<TensorSpec>& shapes, const std::string& of) {
  return add_repeated(
             app, "-s,--shape-input",
             "Input of " + of + ", without the batch, once per tensor: 3,224,224 or 128:int64",
             [&](const std::string& text) { shapes.push_back(parse_shape(text)); })
      ->type_name("SHAPE");
}

void add_inputs(CLI::App& app, std::vector<TensorSpec>& shapes, std::string& file,
                const std::string& of) {
  CLI::Option* typed = add_shapes(app, shapes, of);
  app.add_option_function<std::string>(
         "--inputs", [&](const std::string& path) { file = fs::absolute(path).lexically_normal(); },
         "Real inputs in place of -s: a .npz or .npy file, whose first dimension is the batch")
      ->type_name("FILE")
      ->excludes(typed);
}

void add_libraries(CLI::App& app, Texts& libraries) {
  add_repeated(app, "--load-library", "Shared library of custom operators; may be repeated",
               [&](const std::string& path) { libraries.push_back(fs::absolute(path).string()); })
      ->type_name("FILE");
}

void add_export_options(CLI::App& app, ExportOptions& options) {
  app.add_flag("--random-weights", options.random_weights,
               "Seeded random weights in place of pretrained ones");
  add_count(app, "--seq-len", options.seq_len, 1, 1 << 24, "Tokens per sample of a text model");
  app.add_option("--dtype", options.dtype, "Floating-point type to export in")
      ->check(CLI::IsMember({"float32", "float16", "bfloat16"}));
  app.add_flag("--trust-remote-code", options.trust_remote_code,
               "Run the Python code that a hub repository or model folder brings");
}

void add_split_options(CLI::App& app, SplitOptions& options) {
  app.add_option("--granularity", options.granularity,
                 "Cut between blocks, or inside them too; by default block, or a preset's layers")
      ->check(CLI::IsMember({"block", "sublayer"}));
  add_repeated(app, "--at", "Cut before these modules",
               [&](const std::string& name) { options.at.push_back(name); })
      ->delimiter(',')
      ->type_name("MODULE,...");
}

void define(CLI::App& app, ExportCommand& command) {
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

void define(CLI::App& app, SplitCommand& command) {
  app.add_option("model", command.model, "A TorchScript file")->required()->type_name("FILE");
  app.add_option("-o,--output", command.folder, "Folder for the layers and manifest.yml")
      ->type_name("DIR");
  app.add_flag("--list", command.list, "Print the module tree with sizes, and cut nothing");
  add_inputs(app, command.options.inputs, command.options.inputs_file, "the model");
  add_split_options(app, command.options);
  add_libraries(app, command.libraries);
}

void define(CLI::App& app, ShowCommand& command) {
  app.add_option("results", command.results, "A results file")->required()->type_name("FILE");
  app.add_option("--format", command.format, "How to print it")
      ->check(CLI::IsMember({"table", "json", "csv"}))
      ->capture_default_str();
}

void define(CLI::App& app, MergeCommand& command) {
  app.add_option("results", command.parts, "Results files of one model, machine and settings")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("FILE");
  app.add_option("-o,--output", command.output, "The merged file; one that exists is extended")
      ->required()
      ->type_name("FILE");
}

void define(CLI::App& app, CacheCommand& command) {
  app.add_option_function<std::string>(
         "action", [&](const std::string& action) { command.clear = action == "clear"; },
         "List the cached models, or remove them")
      ->check(CLI::IsMember({"list", "clear"}))
      ->default_str("list");
  app.add_option("text", command.matching, "Only the models with this in their name");
}

void define_model(CLI::App& app, ProfileCommand& command) {
  app.option_defaults()->group("Model");
  app.add_option("-m,--model-name", command.model_name,
                 "Model to export: any source that `export` takes. With -M, only a label")
      ->type_name("NAME")
      ->default_str(default_model);
  app.add_option_function<std::string>(
         "-M,--model-file", [&](const std::string& path) { command.source.file = path; },
         "A whole TorchScript model, or a folder of layer files")
      ->type_name("PATH");
  add_export_options(app, command.source.exported);
  add_split_options(app, command.source.split);
  add_libraries(app, command.libraries);
  add_inputs(app, command.inputs.shapes, command.inputs.file, "the first layer profiled");
  const auto set_batch_sizes = [&](const std::string& text) {
    command.batch_sizes.clear();
    for (const std::string& part : split(text, ',')) {
      const int size = parse_count("-b,--batch-size", part, 1, limits::batch_size);
      if (std::ranges::count(command.batch_sizes, size) == 0) command.batch_sizes.push_back(size);
    }
  };
  app.add_option_function<std::string>(
         "-b,--batch-size", set_batch_sizes,
         "Samples per pass. Several, as in 1,4,16, give a file each: NAME-b1.yml and so on")
      ->type_name("N,...")
      ->default_str(std::to_string(default_batch_size));
}

void define_sweep(CLI::App& app, ProfileCommand& command) {
  app.option_defaults()->group("Sweep");
  add_count(app, "-l,--layer-start", command.layer_start, 1, limits::layers, "First layer");
  add_count(app, "-L,--layer-end", command.layer_end, 1, limits::layers, "Last layer, included");
  const auto set_modes = [&](const Texts& modes) {
    const auto has = [&](const char* mode) { return std::ranges::count(modes, mode) > 0; };
    command.modes = {has("individual"), has("cumulative"), has("range"), command.modes.more_ranges};
  };
  app.add_option_function<Texts>("--mode", set_modes,
                                 "Each layer; start..k for every k; start..end. Any subset")
      ->delimiter(',')
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->check(CLI::IsMember({"individual", "cumulative", "range"}))
      ->default_str("individual");
  add_repeated(app, "--ranges", "More ranges to measure in the same rounds, such as 1-12,13-48",
               [&](const std::string& text) {
                 const auto span = parse_span(text, 1, limits::layers);
                 if (!span)
                   throw UsageError("'" + text + "' is not a range of layers, such as 1-12");
                 command.modes.more_ranges.push_back({span->first, span->second});
               })
      ->delimiter(',')
      ->type_name("A-B,...");
  CLI::Option* iterations =
      add_count(app, "-i,--iterations", command.rule.iterations, 1, limits::iterations,
                "Exactly this many timed passes; by default until each median is known to 2%");
  add_seconds(app, "--max-time", command.rule.max_time_s,
              "Limit on the timed rounds of each group of workers; by default 30 rounds and 3 s")
      ->excludes(iterations);
  app.add_flag("-w,--warmup,!--no-warmup", "Run untimed passes first (the default), or do not");
  add_count(app, "--warmup-passes", command.rule.warmup_passes, 0, limits::iterations,
            "How many; by default until they are steady");
  app.add_flag("--force", command.force, "Measure the chosen layers again");
  add_repeated(app, "--label", "A note of your own for the results; may be repeated",
               [&](const std::string& text) {
                 const std::size_t equals = text.find('=');
                 const std::string key = trim(text.substr(0, equals));
                 if (equals == std::string::npos || key.empty()) {
                   throw UsageError("'" + text + "' is not a label, such as precision=int8");
                 }
                 command.labels.emplace_back(key, text.substr(equals + 1));
               })
      ->type_name("KEY=VALUE");
}

void define_machine(CLI::App& app, ProfileCommand& command) {
  app.option_defaults()->group("Machine");
  app.add_option("-d,--device", command.device, "cpu, cuda or cuda:N")->capture_default_str();
  add_count(app, "--threads", command.threads, 1, 4096,
            "Threads per pass; by default one per core that affinity and CPU quota allow");
  app.add_option_function<std::string>(
         "--cpus", [&](const std::string& text) { command.cpus = parse_cpus(text); },
         "Run only on these CPUs, such as 0-3,8")
      ->type_name("N,...");
  add_size(app, "--memory-budget", command.memory_budget_bytes,
           "Memory for all live workers, such as 2GB; by default half of what is available");
  add_size(app, "--device-memory-budget", command.device_budget_bytes,
           "The same on a GPU; by default half of what is free there");
  add_seconds(app, "--timeout", command.timeout_s, "Longest wait for one load or pass")
      ->default_str(std::to_string(static_cast<int>(command.timeout_s)));
  app.add_option_function<std::string>(
         "--spawn",
         [&](const std::string& how) { command.spawn = how == "exec" ? Spawn::exec : Spawn::fork; },
         "Fork workers from a primed process, or start each anew")
      ->check(CLI::IsMember({"fork", "exec"}))
      ->default_str("fork");
}

void define(CLI::App& app, ProfileCommand& command) {
  app.add_option("-o,--results-yml", command.results, "Results file; one that exists is extended")
      ->type_name("FILE")
      ->capture_default_str();
  app.add_option("--config", "YAML file with any of these flags as keys; flags win")
      ->type_name("FILE")
      ->configurable(false);
  define_model(app, command);
  define_sweep(app, command);
  define_machine(app, command);
}

/// Checks the options against each other, and fills in those that follow from others.
template <typename AnyCommand>
void finish(CLI::App& /*app*/, AnyCommand& /*command*/) {}

void finish(CLI::App& /*app*/, SplitCommand& command) {
  if (!command.list && command.folder.empty()) throw UsageError("split needs -o DIR, or --list");
}

void finish(CLI::App& app, ProfileCommand& command) {
  if (app.count("--config") > 0) apply_config(app, app["--config"]->as<std::string>());
  if (command.layer_start > command.layer_end.value_or(limits::layers)) {
    throw UsageError("--layer-start is after --layer-end");
  }
  if (app.count("--warmup") > 0 && !app["--warmup"]->as<bool>()) {
    if (command.rule.warmup_passes > 0) {
      throw UsageError("--no-warmup and --warmup-passes contradict each other");
    }
    command.rule.warmup_passes = 0;
  }
  if (command.batch_sizes.size() > 1 && !command.inputs.file.empty()) {
    throw UsageError("--inputs holds a batch of one size, so -b cannot name several");
  }
  ModelSource& source = command.source;
  if (!source.file) {
    if (command.model_name.empty()) command.model_name = default_model;
    source.exported.source = command.model_name;
    return;
  }
  if (command.model_name.empty()) {
    const fs::path path = fs::absolute(*source.file).lexically_normal();
    command.model_name = (path.has_filename() ? path : path.parent_path()).filename().string();
  }
  if (source.file->extension() == ".pt2") {
    source.exported.source = std::exchange(source.file, std::nullopt)->string();
  } else if (const Texts flags = export_flags(source.exported); !flags.empty()) {
    throw UsageError(flags[0] + " shapes an export, but -M takes a model as it is");
  } else if (fs::is_directory(*source.file) &&
             (!source.split.at.empty() || !source.split.granularity.empty())) {
    throw UsageError("--at and --granularity cut a whole model, but " + source.file->string() +
                     " is a folder");
  }
}

template <typename Options>
void add_command(CLI::App& app, const char* name, const char* help, Command& chosen) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, help);
  define(*command, *options);
  command->callback([command, options, &chosen] {
    finish(*command, *options);
    chosen = *options;
  });
}

}  // namespace

Command parse_command_line(const Texts& arguments) {
  CLI::App app("Profiles a neural network layer by layer, for splitting it across devices.",
               "shardprof");
  app.set_version_flag("--version", "shardprof " + version());
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();
  Command chosen;
  add_command<ProfileCommand>(app, "profile", "Measure each layer's time and memory", chosen);
  add_command<ShowCommand>(app, "show", "Print a results file", chosen);
  add_command<MergeCommand>(app, "merge", "Join partial results files", chosen);
  add_command<ExportCommand>(app, "export", "Turn a Python model into TorchScript", chosen);
  add_command<SplitCommand>(app, "split", "Cut a TorchScript model into layer files", chosen);
  add_command<CacheCommand>(app, "cache", "List or clear the models that profile has cached",
                            chosen);
  try {
    app.parse(Texts(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForVersion& call) {
    return PrintCommand{std::string(call.what()) + "\n"};
  } catch (const CLI::CallForHelp&) {
    return PrintCommand{app.help()};
  } catch (const CLI::ParseError& error) {
    const std::string command =
        app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw UsageError(std::string(error.what()) + "; see `shardprof " + command + "--help`");
  }
  if (app.get_subcommands().empty()) throw UsageError("name a command; see `shardprof --help`");
  return chosen;
}

}  // namespace shardprof
