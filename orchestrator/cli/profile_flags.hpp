// The flags of `profile`, most of which `fleet` has too.
#pragma once

#include "orchestrator/cli/apply_config.hpp"
#include "orchestrator/cli/model_flags.hpp"

namespace shardprof::cli {

inline void define_model(CLI::App& app, ProfileCommand& command, const std::string& of_batch_size) {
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
  app.add_option_function<std::string>("-b,--batch-size", set_batch_sizes, of_batch_size)
      ->type_name("N,...")
      ->default_str(std::to_string(default_batch_size));
}

inline void define_layers(CLI::App& app, ProfileCommand& command) {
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
}

inline void define_passes(CLI::App& app, ProfileCommand& command) {
  app.option_defaults()->group("Sweep");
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

inline void define_machine(CLI::App& app, ProfileCommand& command) {
  app.option_defaults()->group("Machine");
  app.add_option("-d,--device", command.device, "cpu, cuda or cuda:N")->capture_default_str();
  add_count(app, "--threads", command.threads, 1, limits::threads,
            "Threads per pass; by default one per core that affinity and CPU quota allow");
  add_cpus(app, command.cpus);
  add_size(app, "--memory-budget", command.memory_budget_bytes,
           "Memory for all live workers, such as 2GB; by default half of what is available");
  add_size(app, "--device-memory-budget", command.device_budget_bytes,
           "The same on a GPU; by default half of what is free there");
  add_timeout(app, command.timeout_s);
  app.add_option_function<std::string>(
         "--spawn",
         [&](const std::string& how) { command.spawn = how == "exec" ? Spawn::exec : Spawn::fork; },
         "Fork workers from a primed process, or start each anew")
      ->check(CLI::IsMember({"fork", "exec"}))
      ->default_str("fork");
}

inline void define_extras(CLI::App& app, ProfileCommand& command) {
  constexpr int most_operators = 10'000;
  app.option_defaults()->group("Explaining");
  add_count(app, "--ops", command.extras.operators, 1, most_operators,
            "Give each row its FLOPs and this many of its operators");
  app.add_flag("--tensors", command.extras.tensors,
               "List the largest tensors that each phase of a row adds and removes");
  app.add_flag("--backward", command.extras.backward, "Time the backward pass too");
  app.add_flag("--timeline", command.timeline, "Sample the use of CPU, GPU and memory meanwhile");
  app.add_option("--trace", command.trace, "Write a Chrome trace of the sweep, with the timeline")
      ->type_name("FILE");
}

inline void add_config(CLI::App& app) {
  app.add_option("--config", "YAML file with any of these flags as keys; flags win")
      ->type_name("FILE")
      ->configurable(false);
}

inline void define(CLI::App& app, ProfileCommand& command) {
  app.add_option("-o,--results-yml", command.results, "Results file; one that exists is extended")
      ->type_name("FILE")
      ->capture_default_str();
  add_config(app);
  define_model(app, command,
               "Samples per pass. Several, as in 1,4,16, give a file each: NAME-b1.yml and so on");
  define_layers(app, command);
  define_passes(app, command);
  define_machine(app, command);
  define_extras(app, command);
}

inline void finish(CLI::App& app, ProfileCommand& command) {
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
  command.extras.traced = !command.trace.empty();
  if (command.extras.traced) check_distinct("--trace", command.trace, command.results);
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
  if (export_if_program(source)) return;
  if (const Texts flags = export_flags(source.exported); !flags.empty()) {
    throw UsageError(flags[0] + " shapes an export, but -M takes a model as it is");
  }
  if (fs::is_directory(*source.file) &&
      (!source.split.at.empty() || !source.split.granularity.empty())) {
    throw UsageError("--at and --granularity cut a whole model, but " + source.file->string() +
                     " is a folder");
  }
}

}  // namespace shardprof::cli
