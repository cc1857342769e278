// The flags of `plan` and `verify`.
#pragma once

#include "orchestrator/cli/fleet_flags.hpp"
#include "orchestrator/scenario/consumers.hpp"

namespace shardprof::cli {

constexpr const char* pipeedge_group = "With PipeEdge's files, in place of results";

inline void add_plan_options(CLI::App& app, PlanOptions& options) {
  app.add_option("results", options.results, "A results file for equal hosts, or one for each host")
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("FILE");
  add_count(app, "--stages", options.stages, 1, limits::hosts, "Use at most this many hosts");
  app.add_option("--cluster", options.cluster,
                 "Unequal hosts: their types, results and resources, which win over flags")
      ->type_name("FILE");
  const auto add_resource = [&](const char* flag, const char* type, std::optional<double>& target,
                                auto parse, const char* help) {
    const auto assign = [&target, parse](const std::string& text) { target = parse(text); };
    app.add_option_function<std::string>(flag, assign, help)->type_name(type);
  };
  Resources& resources = options.resources;
  add_resource("--memory", "SIZE", resources.memory_bytes, parse_size,
               "Of each host, such as 2GB; by default that of the profiled machine or GPU");
  add_resource("--bandwidth", "RATE", resources.bytes_per_s, parse_bandwidth,
               "Of each host, such as 1Gbps or 125MB/s; by default transfers are free");
  add_resource("--latency", "TIME", resources.latency_s, parse_duration,
               "Added to each transfer, such as 0.2ms");
  add_resource("--runtime-memory", "SIZE", resources.runtime_bytes, parse_size,
               "That a stage's process takes with no model; by default measured");
  app.add_option("--cuts-for", options.cuts_for,
                 "Plan for that format's consumer: its cuts and its memory")
      ->check(CLI::IsMember({"split-spec", "device-map", "vllm", "balance", "layers"}));
}

inline void check_plan_options(const PlanOptions& options) {
  if (options.results.size() == 1 && options.cluster.empty() && !options.stages) {
    throw UsageError("say which hosts there are: --stages N for equal ones, or --cluster FILE");
  }
}

inline void define(CLI::App& app, PlanCommand& command) {
  constexpr int most_buffers = 1000;
  PlanOptions& options = command.options;
  add_plan_options(app, options);
  add_count(app, "-i,--buffers-in", options.queues.in, 0, most_buffers,
            "Batches that a stage holds on their way in");
  add_count(app, "-o,--buffers-out", options.queues.out, 0, most_buffers, "And on their way out");
  app.add_option("--format", command.format, "By default table, or with PipeEdge's files pipeedge")
      ->check(CLI::IsMember(
          {"table", "json", "pipeedge", "pt", "split-spec", "device-map", "vllm", "balance"}));

  app.option_defaults()->group(pipeedge_group);
  PipeEdgeQuestion& question = options.pipeedge;
  const auto add_text = [&](const char* flags, std::string& target, const char* type,
                            const char* help) {
    app.add_option(flags, target, help)->type_name(type)->capture_default_str();
  };
  add_text("-m,--model-name", question.model_name, "NAME", "The model");
  add_text("-d,--dtype", question.dtype, "NAME", "The type of its activations");
  add_count(app, "-b,--batch-size", question.batch_size, 1, limits::batch_size,
            "Samples per batch");
  add_text("-M,--models-file", question.models_file, "FILE", "Sizes of layers");
  add_text("-T,--dev-types-file", question.types_file, "FILE", "Times and resources by type");
  add_text("-D,--dev-file", question.devices_file, "FILE", "Hosts by type");
}

inline void finish(CLI::App& app, PlanCommand& command) {
  PlanOptions& options = command.options;
  check_plan_options(options);
  if (options.reads_pipeedge_files() && options.resources.any()) {
    throw UsageError("--memory, --bandwidth, --latency and --runtime-memory need a results file");
  }
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_group() == pipeedge_group && option->count() > 0 &&
        !options.reads_pipeedge_files()) {
      throw UsageError(option->get_name() +
                       " is for PipeEdge's files; results say that themselves");
    }
  }
  if (command.format.empty())
    command.format = options.reads_pipeedge_files() ? "pipeedge" : "table";
  if (command.format == "balance" && options.cuts_for.empty()) options.cuts_for = command.format;
  if (!restricts_cuts(command.format)) return;
  if (!options.cuts_for.empty() && options.cuts_for != command.format) {
    throw UsageError("--format " + command.format + " contradicts --cuts-for " + options.cuts_for);
  }
  options.cuts_for = command.format;
}

inline std::vector<LayerRange> parse_partition(const std::string& text) {
  const Texts numbers = split(text, ',');
  std::vector<LayerRange> stages;
  for (std::size_t i = 0; i < numbers.size(); i += 2) {
    const int first = stages.empty() ? 1 : stages.back().last + 1;
    const auto last = i + 1 < numbers.size() ? parse_integer(numbers[i + 1]) : std::nullopt;
    if (parse_integer(numbers[i]) != first || !last || *last < first || *last > limits::layers) {
      throw UsageError("'" + text + "' is not a partition; write each stage's first and last " +
                       "layer, from 1 on and with no gap or overlap, such as 1,24,25,48");
    }
    stages.push_back({first, static_cast<int>(*last)});
  }
  return stages;
}

inline void define(CLI::App& app, VerifyCommand& command) {
  add_plan_options(app, command.options);
  app.add_option_function<std::string>(
         "--partition", [&](const std::string& text) { command.partition = parse_partition(text); },
         "Your own cut in place of the best: each stage's first and last layer")
      ->type_name("A,B,...")
      ->excludes("--cuts-for");
  add_format(app, command.format, {"table", "json"});

  app.option_defaults()->group("Running");
  app.add_option_function<std::string>(
         "-M,--model-file", [&](const std::string& path) { command.model = path; },
         "The model or its layers, if they are no longer where the results say")
      ->type_name("PATH");
  app.add_option("--inputs", command.inputs_file, "The same for a file of inputs")
      ->type_name("FILE");
  add_libraries(app, command.libraries);
  add_count(app, "--microbatches", command.microbatches, 2, limits::iterations,
            "How many to time; by default 5 seconds' worth, from 10 to 500");
  add_repeated(app, "--devices", "One for each stage; by default the profile's kind, from number 0",
               [&](const std::string& device) { command.devices.push_back(device); })
      ->delimiter(',')
      ->type_name("DEVICE,...");
  add_cpus(app, command.cpus);
  app.add_flag("--oversubscribe", command.oversubscribe,
               "Run even if stages must share cores or devices, or memory looks short");
  add_timeout(app, command.timeout_s);
  define_rank(app, command.rank);
}

inline void finish(CLI::App& /*app*/, VerifyCommand& command) {
  PlanOptions& options = command.options;
  if (options.reads_pipeedge_files()) throw UsageError("verify needs a results file, or --cluster");
  if (const auto count = static_cast<int>(command.partition.size()); count > 0) {
    if (options.stages.value_or(count) != count) {
      throw UsageError("--partition has " + counted(count, "stage") + "; leave out --stages");
    }
    options.stages = count;
  }
  check_plan_options(options);
}

}  // namespace shardprof::cli
