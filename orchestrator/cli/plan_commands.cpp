// `plan`, `verify`, `layers` and `convert`.

#include <fmt/format.h>

#include "orchestrator/base/installation.hpp"
#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/report_flag.hpp"
#include "orchestrator/pipeline/profiled_model.hpp"
#include "orchestrator/pipeline/refine.hpp"
#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/plan/formats/pipedream.hpp"
#include "orchestrator/plan/formats/pipeedge.hpp"
#include "orchestrator/plan/formats/server_command.hpp"
#include "orchestrator/plan/workloads/choose.hpp"
#include "orchestrator/plan/workloads/step_view.hpp"
#include "orchestrator/report/html_report.hpp"
#include "orchestrator/report/plan_view.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof::cli {
namespace {

constexpr const char* pipeedge_group = "With PipeEdge's files, in place of results";

void add_plan_options(CLI::App& app, PlanRequest& options) {
  app.add_option("results", options.results, "A results file for equal hosts, or one for each host")
      ->take_all()
      ->type_name("FILE");
  add_count(app, "--stages", options.stages, 1, limits::hosts,
            "Use at most this many equal hosts, which may be machines or GPUs; by default only the "
            "profiled one");
  app.add_option("--cluster", options.cluster,
                 "Named or unequal hosts: their types, results and resources, which win over flags")
      ->type_name("FILE");
  Resources& resources = options.resources;
  add_value(app, "--memory", "SIZE", resources.memory_bytes,
            "Of each host, such as 2GB; by default that of the profiled machine or GPU",
            parse_size);
  add_value(app, "--reserve", "SIZE", options.reserve_bytes,
            "To leave free on each device whose memory was detected; by default 1GiB", parse_size);
  add_value(app, "--bandwidth", "RATE", resources.bytes_per_s,
            "Of each host, such as 1Gbps or 125MB/s; by default transfers are free",
            parse_bandwidth);
  add_value(app, "--latency", "TIME", resources.latency_s, "Added to each transfer, such as 0.2ms",
            parse_duration);
  add_value(app, "--runtime-memory", "SIZE", resources.runtime_bytes,
            "That a stage's process takes with no model; by default measured", parse_size);
  add_count(app, "--devices-per-host", resources.devices, 1, limits::devices,
            "GPUs in each host, which is then a machine; --memory is that of each GPU");
  add_value(app, "--interconnect", "RATE", resources.interconnect_bytes_per_s,
            "Between a host's devices, such as 450GB/s; by default the measured all-reduce",
            parse_bandwidth);
  add_count(app, "--tensor-parallel", options.tensor_parallel, 1, limits::devices,
            "Ranks in each stage; by default the best that was measured");
  add_count(
      app, "--replicas", options.training.replicas, 1, limits::hosts,
      "Copies of the pipeline, for training or generation; by default chosen for training, and for "
      "hosts that state their devices");
  add_repeated(app, "--add", "N:TYPE,...",
               "Hosts that you do not have yet: so many more of a type, perhaps with other "
               "resources, as in 2:board,memory=8GB,bandwidth=10Gbps; may be repeated",
               [&](const std::string& text) { options.added.push_back(parse_added_hosts(text)); });
  app.add_flag("--one-machine", options.is_one_machine,
               "The hosts are cores of the profiled machine, and share its speed and its memory");
  app.add_option_function<std::string>(
         "--cuts-for", [&](const std::string& format) { options.cuts_for = consumer_of(format); },
         "Plan for that format's consumer: its cuts and its memory")
      ->check(
          CLI::IsMember({"split-spec", "device-map", "vllm", "sglang", "vllm-serve", "sglang-serve",
                         "balance", "llama.cpp", "megatron", "torchtitan", "deepspeed", "layers"}));
}

void add_plan_generation(CLI::App& app, PlanRequest& options) {
  add_generation(app, options.generation, true);
  app.add_option_function<std::string>(
         "--objective",
         [&](const std::string& name) {
           options.objective = name == "latency" ? Objective::latency : Objective::throughput;
         },
         "A lone user's time per token, or the tokens per second of all; by default the second for "
         "several users")
      ->check(CLI::IsMember({"latency", "throughput"}));
  app.add_option_function<std::string>(
         "--flash-attn", [&](const std::string& name) { options.flash_attention = name == "on"; },
         "Under llama.cpp; by default whichever gives the whole answer sooner")
      ->check(CLI::IsMember({"on", "off"}));
  add_tokens(app, "--ubatch-size", options.micro_batch, 1,
             "The same for the tokens of a prompt that go through at once");
  add_llama_cpp(app);
  app.add_flag_callback(
      "--no-dry-run", [&] { options.asks_llama_cpp = false; },
      "Estimate llama.cpp's memory and its default, and do not ask it or its servers");
}

void add_traffic(CLI::App& app, Traffic& traffic) {
  app.option_defaults()->group("Serving");
  add_flag(
      app, "--request-rate", "RATE",
      "Requests that arrive in a second, or max for the highest rate",
      [&](const std::string& text) {
        constexpr double least_rate = 1e-6;
        traffic.wants_highest = lower_case(text) == "max";
        if (traffic.wants_highest) return;
        traffic.rate = parse_number(text.ends_with("/s") ? text.substr(0, text.size() - 2) : text);
        if (traffic.rate.value_or(0) < least_rate)
          throw UsageError("--request-rate takes a number above 0, such as 2.5, or max, not '" +
                           text + "'");
      });
  add_value(app, "--requests", "FILE", traffic.requests_file,
            "A CSV file of the requests' lengths, and perhaps their times")
      ->excludes("--prompt", "--gen");
  add_count(app, "--max-sequences", traffic.sequences, 1, limits::users,
            "Requests that a replica works on at once; by default a measured batch for each stage");
  add_tokens(app, "--max-batch-tokens", traffic.batch_tokens, 1,
             "Tokens in a server's batch; by default 2048");
  add_value(app, "--calibration", "FILE", traffic.calibration_file,
            "Take the server's own times from what `verify --server --calibrate` wrote");
}

/// A calibration says which server the plan is for.
void follow_calibration(PlanRequest& options) {
  if (options.traffic.calibration_file.empty() || !options.cuts_for.empty()) return;
  const std::string server = read_calibration(options.traffic.calibration_file).server;
  if (counts_blocks(server)) options.cuts_for = server;
}

void add_plan_training(CLI::App& app, TrainingRequest& options) {
  app.option_defaults()->group("Training");
  app.add_flag("--train", options.is_wanted,
               "Plan a step of training, as results of `profile --train` imply");
  app.add_option_function<std::string>(
         "--optimizer", [&](const std::string& name) { options.optimizer = name; },
         "It must be the one that was profiled")
      ->check(CLI::IsMember({"adamw", "sgd"}));
  app.add_option_function<std::string>(
         "--schedule",
         [&](const std::string& name) { options.schedule = read_schedule(yaml::text(name)); },
         "The order of the passes")
      ->check(CLI::IsMember(Texts(schedule_names.begin(), schedule_names.end())))
      ->default_str("1f1b");
  add_count(app, "--stages-per-host", options.stages_per_host, 2, limits::layers,
            "With the interleaved schedule; by default 2");
  add_count(app, "--global-batch", options.global_batch, 1, std::numeric_limits<int>::max(),
            "Samples in a step; by default 4 microbatches for each host. The plan chooses the "
            "replicas, and among results at several batch sizes");
  app.add_option_function<std::string>(
         "--recompute",
         [&](const std::string& name) {
           options.recompute = name == "always"  ? Recompute::always
                               : name == "never" ? Recompute::never
                                                 : Recompute::where_needed;
         },
         "Which stages keep only each layer's input; with auto, those that would not fit otherwise")
      ->check(CLI::IsMember({"auto", "always", "never"}))
      ->default_str("auto");
}

std::vector<LayerRange> parse_partition(const std::string& text) {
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

void add_partition(CLI::App& app, std::vector<LayerRange>& partition) {
  add_value(app, "--partition", "A,B,...", partition,
            "Your own cut in place of the best: each stage's first and last layer", parse_partition)
      ->excludes("--cuts-for");
}

/// Returns how many hosts so many stages take, in all the replicas.
int hosts_for(const PlanRequest& options, std::size_t stages) {
  const auto each =
      static_cast<std::int64_t>((stages - 1) / options.training.settled_stages_per_host() + 1);
  return static_cast<int>(
      std::min<std::int64_t>(each * options.training.replicas.value_or(1), limits::hosts));
}

/// `source` has given so many stages, which decide the hosts.
void take_stage_count(PlanRequest& options, std::size_t count, const std::string& source) {
  if (options.resources.devices && options.stages) return;  // A host then has several.
  const int hosts = hosts_for(options, count);
  if (options.stages.value_or(hosts) != hosts && std::cmp_not_equal(*options.stages, count)) {
    throw UsageError(source + " has " + counted(static_cast<std::int64_t>(count), "stage") +
                     "; leave out --stages");
  }
  options.stages = hosts;
}

std::vector<fs::path> files_read_for(const PlanRequest& options) {
  std::vector<fs::path> files{options.cluster, options.traffic.requests_file,
                              options.traffic.calibration_file};
  files.insert(files.end(), options.results.begin(), options.results.end());
  return files;
}

/// Returns the arguments that decide the plan, without those that say what to do with it.
Texts deciding_arguments(const CLI::App& app) {
  const std::set<std::string> others{"--html", "--format", "--emit", "--emit-from", "--refine"};
  Texts words;
  for (const CLI::Option* option : app.get_options()) {
    if (others.contains(option->get_name())) continue;
    for (const std::string& value : option->results()) {
      if (!option->get_positional()) words.push_back(option->get_name());
      if (option->get_expected_max() > 0) words.push_back(value);
    }
  }
  return words;
}

struct PlanCommand {
  PlanRequest options;
  PipeEdgeQuestion question;
  std::vector<LayerRange> partition;
  std::string format;
  bool refines = false;
  std::optional<fs::path> emitted;
  std::optional<fs::path> model;
  ReportFlag page;

  void define(CLI::App& app) {
    constexpr int most_buffers = 1000;

    add_plan_options(app, options);
    add_partition(app, partition);
    add_count(app, "-i,--buffers-in", options.queues.in, 0, most_buffers,
              "Batches that a stage holds on their way in");
    add_count(app, "-o,--buffers-out", options.queues.out, 0, most_buffers, "And on their way out");
    app.add_option("--format", format,
                   "A table by default, or the plan as another program takes it")
        ->check(CLI::IsMember({"table", "json", "pipeedge", "pt", "split-spec", "device-map",
                               "vllm", "sglang", "vllm-serve", "sglang-serve", "balance",
                               "llama.cpp", "megatron", "torchtitan", "deepspeed"}));
    page.define(app);
    add_value(app, "--max-latency", "TIME", options.limits.latency_s,
              "Of a forward pass. Given results at several batch sizes, it chooses among them",
              parse_duration);

    app.add_flag("--refine", refines,
                 "First measure the stages of the best few plans on this machine, into the results")
        ->excludes("--partition");
    add_value(app, "--emit", "DIR", emitted,
              "Write each stage as one module that runs without shardprof, with an example runner");
    add_value(app, "--emit-from", "PATH", model,
              "The model, its checkpoint or its layers, if they have moved")
        ->needs("--emit");

    add_plan_generation(app, options);
    add_value(app, "--max-ttft", "TIME", options.limits.ttft_s,
              "Limit on the time to the first token. Without --users, plan for the most that the "
              "limits allow. For arriving requests, both are on the 99th percentile",
              parse_duration);
    add_value(app, "--max-tpot", "TIME", options.limits.tpot_s,
              "The same for the time per token, at the full context and with the other users' "
              "prompts in between",
              parse_duration);

    add_traffic(app, options.traffic);

    add_plan_training(app, options.training);
    add_count(app, "--microbatches", options.training.microbatches, 1, limits::microbatches,
              "In a step, through each replica; by default 4 for each host")
        ->each([&](const std::string& /*text*/) { options.training.is_wanted = true; });

    app.option_defaults()->group(pipeedge_group);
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

  void complete(const CLI::App& app) {
    for (const char* flag : {"--memory", "--reserve", "--bandwidth", "--latency",
                             "--runtime-memory", "--add", "--emit", "--refine", "--html",
                             "--devices-per-host", "--interconnect", "--tensor-parallel"}) {
      if (!options.has_results() && app.count(flag) > 0)
        throw UsageError(std::string(flag) + " needs a results file, or --cluster");
    }
    options.other_source = std::bind_front(scenario_from_pipeedge, question);
    if (emitted) check_stage_folder(*emitted);
    for (const CLI::Option* option : app.get_options()) {
      if (option->get_group() == pipeedge_group && option->count() > 0 && options.has_results()) {
        throw UsageError(option->get_name() +
                         " is for PipeEdge's files; results say that themselves");
      }
    }
    if (format.empty()) format = options.has_results() ? "table" : "pipeedge";
    if ((format == "balance" || format == "deepspeed") && options.cuts_for.empty())
      options.cuts_for = format;
    if (emitted || refines || format == "pipeedge" || format == "pt") {
      if (options.tensor_parallel > 1 && !emitted && !refines)
        throw UsageError("--format " + format +
                         " has no tensor parallelism; leave out --tensor-parallel");
      options.tensor_parallel = options.tensor_parallel.value_or(1);
    }
    options.has_stages = !partition.empty();
    if (const std::string consumer = consumer_of(format);
        restricts_cuts(consumer) || consumer == llama_cpp_name) {
      if (!options.cuts_for.empty() && options.cuts_for != consumer)
        throw UsageError("--format " + format + " contradicts --cuts-for " + options.cuts_for);
      options.cuts_for = consumer;
    }
    if (partition.empty()) follow_calibration(options);
  }

  int run(CLI::App& app, const Context& context) {
    complete(app);
    page.open(files_read_for(options));
    Console& console = context.console;
    if (refines) refine_plan(options, console);
    if (!partition.empty()) {
      if (options.limits.latency_s || (options.limits.are_on_tokens() && !options.traffic.any()))
        throw UsageError("limits on time guide the search; leave them out, or --partition");
      if (!options.cuts_for.empty())
        throw UsageError("--format " + format + " chooses its own cuts; leave out --partition");
      take_stage_count(options, partition.size(), "--partition");
    }
    const std::unique_ptr<Pipeline> pipeline = open_pipeline(options, console);
    if (partition.empty()) {
      complete_plan(*pipeline, console);
    } else {
      adopt_partition(*pipeline, partition);
      complete_given_plan(*pipeline, console);
    }
    if (options.is_one_machine)
      note_unmeasured_sharing(pipeline->scenario.problem, pipeline->plan.stages, console);
    if (emitted) emit_plan(*emitted, model, *pipeline, console);
    const ConsumerPlan given = as_asked_for(*pipeline, console);
    print_result(given.text);
    page.write(
        [&](const Texts& warnings) {
          return html::plan_page(*pipeline, notes_for(given, app), warnings);
        },
        console);
    return 0;
  }

  ConsumerPlan as_asked_for(const Pipeline& pipeline, Console& console) const {
    if (format == "table") return {plan_table(pipeline, stdout_style())};
    if (pipeline.plan.bound_s) console.note(pipeline.describe_gap());
    const bool is_json = format == "json";
    const std::string& consumer = is_json ? pipeline.scenario.consumer : format;
    ConsumerPlan given;
    if (is_server_command(format))
      pipeline.load();  // It throws unless the results are of generation.
    if (!consumer.empty() && consumer != "layers") given = pipeline.for_consumer(consumer);
    std::ranges::for_each(given.warnings, warnings_to(console));
    if (is_json) given = {plan_json(pipeline)};
    for (const std::string& note : given.notes) console.note(note);
    return given;
  }

  html::PlanNotes notes_for(const ConsumerPlan& given, const CLI::App& app) const {
    if (format != "table" && format != "json") {
      return {.command = given.text,
              .purpose = "This is the plan as --format " + format + " prints it.",
              .advice = given.notes};
    }
    return how_to_verify(deciding_arguments(app));
  }
};

struct VerifyCommand {
  VerifyRequest request;
  fleet::RankOptions rank;
  std::optional<fs::path> emitted;
  std::optional<std::string> saved;
  ServerRequest server;
  ReportFlag page;
  std::string format = "table";

  void define(CLI::App& app) {
    add_plan_options(app, request.plan);
    add_partition(app, request.partition);
    add_value(app, "--emitted", "DIR", emitted,
              "Run the stages that `plan --emit` wrote, in turns with their layers")
        ->excludes("--partition", "--cuts-for");
    add_value(
        app, "--plan", "FILE", saved,
        "Run this output of `plan --format json`, with its hosts and settings, and no new search")
        ->excludes("--partition", "--emitted", "--add");
    add_repeated(
        app, "--against", "even|A,B,...",
        "Run the even split or that partition too, in turns with the plan; may be repeated",
        [&](const std::string& text) {
          if (text != "even" && text.find(',') == std::string::npos)
            throw UsageError("write even, or a partition such as 1,24,25,48, not '" + text + "'");
          request.against.push_back(text == "even" ? std::vector<LayerRange>()
                                                   : parse_partition(text));
        });
    add_format(app, format, {"table", "json"});
    page.define(app, "Also write a report of the plan and its run");

    add_plan_generation(app, request.plan);
    add_value(app, "--text", "TEXT", request.text,
              "Every user's prompt, in place of made-up tokens. The answer is printed")
        ->excludes("--prompt");

    add_traffic(app, request.plan.traffic);
    CLI::Option* url = add_value(app, "--server", "URL", server.url,
                                 "Send the requests to this running OpenAI-compatible server, with "
                                 "any key in SHARDPROF_API_KEY");
    url->excludes("--emitted", "--against", "--text", "--html");
    add_value(app, "--calibrate", "FILE", server.calibrate,
              "First measure the server's own times, into this file for --calibration")
        ->needs(url)
        ->excludes("--calibration");
    add_count(app, "--request-count", server.count, 1, limits::requests,
              "How many to send at the rate; by default a minute's worth, and at least 20")
        ->needs(url);

    add_plan_training(app, request.plan.training);
    add_count(app, "--steps", request.steps, 1, limits::iterations,
              "How many to time; by default 5 to 20 seconds' worth, and at least 3");

    app.option_defaults()->group("Running");
    add_value(app, "-M,--model-file", "PATH", request.model,
              "The model, its checkpoint or its layers, if they have moved");
    add_value(app, "--inputs", "FILE", request.inputs_file, "The same for a file of inputs");
    add_libraries(app, request.libraries);
    add_count(app, "--microbatches", request.microbatches, 1, limits::iterations,
              "How many to time, or how many runs of the conversations; by default 5 to 20 "
              "seconds' worth. In training, those of a step");
    with_commas(
        add_repeated(app, "--devices", "DEVICE,...",
                     "One for each stage; by default the profile's kind, from number 0",
                     [&](const std::string& device) { request.devices.push_back(device); }));
    add_cpus(app, request.cpus);
    app.add_flag("--oversubscribe", request.oversubscribe,
                 "Run even if stages must share cores or devices, or memory looks short");
    app.add_flag("--original,!--no-original", request.checks_original,
                 "Load the model that was exported, and compare with it (the default), or do not");
    add_timeout(app, request.timeout_s);
    add_rank_options(app, rank);
  }

  void take_given_stages(const Launcher& launcher) {
    PlanRequest& options = request.plan;
    // Only rank 0 plans.
    if (emitted && launcher.rank == 0) request.emitted = EmittedStages::read(*emitted);
    if (saved && launcher.rank == 0) {
      const auto count = std::ssize(request.saved.emplace(*saved).stages());
      if (options.stages && *options.stages < request.saved->hosts())
        throw UsageError(*saved + " has " + counted(count, "stage") + "; leave out --stages");
    }
    const std::size_t given =
        request.emitted ? request.emitted->stages.size() : request.partition.size();
    if (given > 0) {
      take_stage_count(options, given, emitted ? emitted->string() : "--partition");
      for (const std::vector<LayerRange>& baseline : request.against) {
        if (!baseline.empty())
          options.stages = std::max(*options.stages, hosts_for(options, baseline.size()));
      }
    }
  }

  int run_against_server(const CLI::App& app, Console& console) {
    for (const char* flag :
         {"--microbatches", "--devices", "--cpus", "--oversubscribe", "--inputs"}) {
      if (app.count(flag) > 0)
        throw UsageError(std::string(flag) +
                         " is for our own stages, and does not go with --server");
    }
    if (app.count("--timeout") > 0) server.timeout_s = request.timeout_s;
    request.plan.traffic.has_server = true;
    if (request.partition.empty()) follow_calibration(request.plan);
    const ServerVerdict verdict = verify_server(request, server, console);
    print_result(format == "json" ? server_json(verdict) : server_table(verdict, stdout_style()));
    return 0;
  }

  int run(CLI::App& app, const Context& context) {
    PlanRequest& options = request.plan;
    if (!options.has_results() && !saved)
      throw UsageError("verify needs a results file, or --cluster, or --plan");
    options.training.microbatches = request.microbatches;
    const Launcher launcher = find_launcher();
    take_given_stages(launcher);
    if (app.count("--server") > 0) return run_against_server(app, context.console);
    if (options.traffic.any())
      throw UsageError(
          "arriving requests are for a running server; give its address with --server");
    std::vector<fs::path> inputs = files_read_for(options);
    inputs.insert(inputs.end(), {saved.value_or(""), request.inputs_file});
    if (launcher.rank == 0) page.open(inputs);
    const auto report = [&](const Verdict& verdict) {
      print_result(format == "json" ? verify_json(verdict) : verify_table(verdict, stdout_style()));
      page.write(
          [&](const Texts& warnings) {
            return html::plan_page(*verdict.pipeline, {.verification = verify_table(verdict, {})},
                                   warnings);
          },
          context.console);
      if (verdict.matches()) return 0;
      if (verdict.difference.empty()) {
        throw Error("the layers do not match the original model: " + verdict.original->difference +
                    "; if the model has changed since, profile it again");
      }
      throw Error(verdict.pipeline->describe_mismatch() + ": " + verdict.difference);
    };
    // One task of srun is how a command is run on a node, and may hold a whole pipeline.
    if (launcher.ranks > 1 || !rank.host.empty() ||
        (launcher.is_mpirun && !options.cluster.empty())) {
      if (!saved) options.tensor_parallel = options.tensor_parallel.value_or(1);
      return context.verify_on_fleet(request, rank, report, context.console);
    }
    return report(verify_here(request, context.console));
  }
};

struct LayersCommand {
  std::string results;
  fs::path folder;
  ModelPlace place{.needs_inputs = false};
  int first = 1;
  std::optional<int> last;

  void define(CLI::App& app) {
    app.add_option("results", results, "A results file")->required()->type_name("FILE");
    add_value(app, "-o,--output", "DIR", folder, "A new or empty folder")->required();
    add_count(app, "-l,--layer-start", first, 1, limits::layers, "First layer");
    add_count(app, "-L,--layer-end", last, 1, limits::layers, "Last layer, included");
    add_value(app, "-M,--model-file", "PATH", place.model,
              "The model, its checkpoint or its layers, if they have moved");
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    const Results profile = read_results(results);
    const LayerRange layers{first, last.value_or(profile.layers)};
    write_profiled_layers(place, profile, layers, folder, context.console);
    context.console.note("wrote " + to_string(layers) + " to " + folder.string());
    return 0;
  }
};

void add_amount(CLI::App& app, const std::string& flag, std::optional<double>& target,
                const std::string& help) {
  add_flag(app, flag, "N", help, [&target, flag](const std::string& text) {
    target = parse_number(text);
    if (target.value_or(-1) < 0)
      throw UsageError(flag + " takes a number with no unit, not " + text);
  });
}

struct ConvertCommand {
  std::string input = default_results;
  std::string output;
  bool overwrite = false;
  DeviceType type;

  /// A target with a flag of its own for the output is one of PipeEdge's files, which is extended.
  CLI::App& add_target(CLI::App& app, const char* name, const std::string& output_flag,
                       const char* fallback, const char* help) {
    CLI::App& target = *app.add_subcommand(name, help);
    const bool extends = !output_flag.empty();
    add_value(target, "-i,--results-yml", "FILE", input, "A results file with every layer")
        ->default_str(input);
    add_value(target, "-o,--output" + output_flag, "FILE", output,
              extends ? "The file to extend or create" : "The file to write")
        ->default_str(fallback);
    if (extends) target.add_flag("-f,--overwrite", overwrite, "Replace an entry that exists");
    return *target.callback([this, fallback] {
      if (output.empty()) output = fallback;
    });
  }

  void define(CLI::App& app) {
    app.require_subcommand(0, 1);
    add_target(app, "models", ",--models-yml", "models.yml",
               "Add the model to PipeEdge's models file");
    CLI::App& types = add_target(app, "device-types", ",--dev-types-yml", "device_types.yml",
                                 "Add the times to PipeEdge's device types file");
    types.add_option("type", type.name, "Name of the device type")->required();
    add_amount(types, "--dev-type-mem", type.memory_mb,
               "Also -dtm. Memory in MB of 2^20 bytes; a new type needs it");
    add_amount(types, "--dev-type-bw", type.bandwidth_mbps,
               "Also -dtb. Bandwidth in Mbps of 2^20 bits; a new type needs it");
    add_target(app, "pipedream", "", "graph.txt", "Write PipeDream's graph");
  }

  int run(CLI::App& app, const Context& context) const {
    if (app.got_subcommand("device-types") && trim(type.name).empty()) {
      throw UsageError("the device type needs a name");
    }
    if (app.get_subcommands().empty()) {
      throw UsageError("convert needs one of models, device-types and pipedream");
    }
    refuse_to_overwrite("-o", output, {input});
    const Results results = read_whole_profile(input);
    std::ranges::for_each(results.unused_keys, warnings_to(context.console));
    if (results.is_of_stand_in() && !app.got_subcommand("models")) {
      throw Error(
          "the times in " + input +
          " are of a stand-in for a quantised model, and that file could not say so; use `plan`");
    }
    if (results.generation) {
      throw Error(input +
                  " is of generation, and these files have no place for a cache; profile without "
                  "-p for them");
    }
    if (results.training && !app.got_subcommand("pipedream"))
      throw Error(
          input +
          " is of training, and PipeEdge runs only forward passes; profile without --train");
    if (app.got_subcommand("pipedream")) {
      write_pipedream_graph(results, output, context.console);
      return 0;
    }
    const bool replaced = edit_yaml_file(output, [&](yaml::Node& file) {
      return app.got_subcommand("models") ? add_model(file, results, overwrite)
                                          : add_device_profile(file, type, results, overwrite);
    });
    context.console.note(
        fmt::format(fmt::runtime(replaced ? "replaced {} in {}" : "added {} to {}"),
                    results.model_name, output));
    return 0;
  }
};

}  // namespace

void add_plan_commands(Program& program) {
  program.add<PlanCommand>("plan",
                           "Find the best split, and print it for vLLM, llama.cpp and others");
  program.add<VerifyCommand>("verify",
                             "Run a plan, and set its real times beside the predicted ones");
  program.add<LayersCommand>("layers", "Write the profiled layers as files that PyTorch loads");
  program.add<ConvertCommand>("convert", "Write the input of another scheduler");
}

}  // namespace shardprof::cli
