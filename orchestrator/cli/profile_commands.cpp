// `profile`, and `fleet`, which has most of its flags.

#include <fmt/format.h>

#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/config_file.hpp"
#include "orchestrator/model/gguf_headers.hpp"
#include "orchestrator/report/results_view.hpp"

namespace shardprof::cli {
namespace {

void define_model(CLI::App& app, ProfileRequest& request, const std::string& of_batch_size) {
  app.option_defaults()->group("Model");
  app.add_option("-m,--model-name", request.model.name,
                 "OWNER/MODEL on the hub, a folder, a GGUF model, or another source that `export` "
                 "takes. With -M, only a label")
      ->type_name("NAME")
      ->default_str(default_model);
  add_value(app, "-M,--model-file", "PATH", request.model.source.file,
            "A whole exported model, a folder of layer files, or a GGUF file");
  app.add_option("--runtime",
                 "What runs it. For -m, auto takes torchscript where a trace does what the model "
                 "does, and else eager, its own Python")
      ->check(CLI::IsMember(
          {auto_runtime_name, torchscript_name, eager_name, aoti_name, llama_cpp_name}))
      ->default_str(auto_runtime_name);
  add_export_options(app, request.model.source.exported);
  add_split_options(app, request.model.source.split);
  add_libraries(app, request.host.setup.libraries);
  add_inputs(app, request.model.inputs.shapes, request.model.inputs.file,
             "the first layer profiled");
  const auto set_batch_sizes = [&](const std::string& text) {
    if (has_thousands_comma(text)) {
      throw UsageError("-b " + text +
                       " may be one size or several; put nothing between the thousands");
    }
    request.batch_sizes.clear();
    for (const std::string& part : split(text, ',')) {
      const int size = parse_count("-b,--batch-size", part, 1, limits::batch_size);
      if (std::ranges::count(request.batch_sizes, size) == 0) request.batch_sizes.push_back(size);
    }
  };
  add_flag(app, "-b,--batch-size", "N,...", of_batch_size, set_batch_sizes)
      ->default_str(std::to_string(default_batch_size));
}

void define_generation(CLI::App& app, ProfileRequest& request) {
  add_generation(app, request.model.generation, false);
  add_count(app, "--images", request.model.source.exported.images, 0, limits::tokens,
            "Pictures in each prompt, whose tokens count towards -p");
}

void define_training(CLI::App& app) {
  app.option_defaults()->group("Training");
  app.add_flag("--train",
               "Profile the forward and backward pass in training mode, and the optimiser");
  app.add_option("--optimizer", "With --train")
      ->check(CLI::IsMember({"adamw", "sgd"}))
      ->default_str("adamw");
}

void define_layers(CLI::App& app, ProfileRequest& request) {
  app.option_defaults()->group("Sweep");
  add_count(app, "-l,--layer-start", request.model.layer_start, 1, limits::layers, "First layer");
  add_count(app, "-L,--layer-end", request.model.layer_end, 1, limits::layers,
            "Last layer, included");
  const auto set_modes = [&](const Texts& modes) {
    const auto has = [&](const char* mode) { return std::ranges::count(modes, mode) > 0; };
    request.modes = {has("individual"), has("cumulative"), has("range"), request.modes.more_ranges};
  };
  with_commas(app.add_option_function<Texts>(
                  "--mode", set_modes, "Each layer; start..k for every k; start..end. Any subset"))
      ->take_all()
      ->check(CLI::IsMember({"individual", "cumulative", "range"}))
      ->default_str("individual");
  with_commas(add_repeated(
      app, "--ranges", "A-B,...", "More ranges to measure in the same rounds, such as 1-12,13-48",
      [&](const std::string& text) {
        const auto span = parse_span(text, 1, limits::layers);
        if (!span) throw UsageError("'" + text + "' is not a range of layers, such as 1-12");
        request.modes.more_ranges.push_back({span->first, span->second});
      }));
}

void define_trial(CLI::App& app, ProfileRequest& request) {
  app.add_flag_function(
      "--trial,!--no-trial", [&](std::int64_t count) { request.trial = count > 0; },
      "Then run the layers in stages, so that plans can correct their sums; by default unless -i "
      "is below 5. Under llama.cpp, try other threads and micro-batches");
}

void define_passes(CLI::App& app, ProfileRequest& request) {
  app.option_defaults()->group("Sweep");
  CLI::Option* iterations =
      add_count(app, "-i,--iterations", request.rule.iterations, 1, limits::iterations,
                "Exactly this many timed passes; by default until the total is known to 2%");
  add_value(app, "--max-time", "SECONDS", request.rule.max_time_s,
            "Limit on the timed rounds of each group of workers; by default it follows the "
            "model's speed",
            std::bind_front(parse_seconds, "--max-time"))
      ->excludes(iterations);
  app.add_flag("-w,--warmup,!--no-warmup", "Run untimed passes first (the default), or do not");
  add_count(app, "--warmup-passes", request.rule.warmup_passes, 0, limits::iterations,
            "How many; by default until they are steady");
  app.add_flag_function(
      "--distinct,!--no-distinct", [&](std::int64_t count) { request.distinct = count > 0; },
      "Measure only a few of the layers that do the same, or all; by default a few only for a "
      "model that does not fit in memory");
  app.add_flag("--force", request.force, "Measure the chosen layers again");
  add_repeated(app, "--label", "KEY=VALUE", "A note of your own for the results; may be repeated",
               [&](const std::string& text) {
                 const std::size_t equals = text.find('=');
                 const std::string key = trim(text.substr(0, equals));
                 if (equals == std::string::npos || key.empty()) {
                   throw UsageError("'" + text + "' is not a label, such as precision=int8");
                 }
                 request.labels.emplace_back(key, text.substr(equals + 1));
               });
}

void define_machine(CLI::App& app, ProfileRequest& request) {
  app.option_defaults()->group("Machine");
  app.add_option("-d,--device", request.host.device,
                 "cpu, cuda or cuda:N; under llama.cpp, any that it lists")
      ->capture_default_str();
  add_flag(app, "--tensor-parallel", "N,...",
           "Also measure one rank's share at these degrees, and the all-reduce between the ranks",
           [&](const std::string& text) {
             std::set<int> degrees;
             for (const std::string& part : split(text, ','))
               degrees.insert(parse_count("--tensor-parallel", part, 1, limits::devices));
             request.degrees.assign(degrees.upper_bound(1), degrees.end());
           });
  add_host_options(app, request.host);
  app.add_option_function<std::string>(
         "--spawn",
         [&](const std::string& how) {
           request.host.spawn = how == "exec" ? Spawn::exec : Spawn::fork;
         },
         "Fork workers from a primed process, or start each anew")
      ->check(CLI::IsMember({"fork", "exec"}))
      ->default_str("fork");
}

constexpr const char* llama_cpp_group = "Under llama.cpp";

void define_llama_cpp(CLI::App& app, ProfileRequest& request) {
  LlamaSettings& settings = request.host.setup.llama_cpp.emplace();
  add_llama_settings(app, settings);
  add_flag(app, "--rpc", "HOST:PORT", "Measure the device of that rpc-server",
           [&](const std::string& text) { settings.rpc_servers = {parse_rpc_address(text)}; });
}

void define_extras(CLI::App& app, ProfileRequest& request) {
  constexpr int most_operators = 10'000;
  app.option_defaults()->group("Explaining");
  add_count(app, "--ops", request.extras.operators, 1, most_operators,
            "Give each row its FLOPs and this many of its operators");
  app.add_flag("--tensors", request.extras.tensors,
               "List the largest tensors that each phase of a row adds and removes");
  app.add_flag("--backward", request.extras.backward, "Time the backward pass too");
  app.add_flag("--timeline", request.timeline, "Sample the use of CPU, GPU and memory meanwhile");
  app.add_option("--trace", request.trace, "Write a Chrome trace of the sweep, with the timeline")
      ->type_name("FILE");
}

void add_config(CLI::App& app) {
  app.add_option("--config", "YAML file with any of these flags as keys; flags win")
      ->type_name("FILE")
      ->configurable(false);
}

void complete_generation(const CLI::App& app, ModelRequest& model) {
  const GenerationRequest& generation = model.generation;
  if (!generation.prompt && !model.source.is_gguf) {
    if (model.source.exported.images > 0)
      throw UsageError("--images is for generation; give the prompt's whole length with -p");
    if (generation.any())
      throw UsageError("-n, -c and --users are for generation; give the prompt's length with -p");
    return;
  }
  settle(generation, {.prompt = default_prompt, .gen = default_gen});
  for (const auto& [flag, reason] : std::initializer_list<std::pair<const char*, const char*>>{
           {"--batch-size", "--users sets the largest batch"},
           {"--seq-len", "-p and -n set the lengths"},
           {"--shape-input", "-p and -n set the lengths"},
           {"--granularity", "each block is a layer"},
           {"--at", "each block is a layer"},
           {"--backward", "there is no backward pass"}}) {
    const CLI::Option* option = app.get_option_no_throw(flag);
    if (option != nullptr && option->count() > 0) {
      throw UsageError(fmt::format("{} does not go with {}: in generation {}", flag,
                                   generation.prompt ? "-p" : "a GGUF file", reason));
    }
  }
  ExportOptions& exported = model.source.exported;
  const bool has_inputs = !model.inputs.file.empty();
  if ((has_inputs || exported.images > 0) &&
      (model.source.file ||
       (exported.runtime != auto_runtime_name && exported.runtime != eager_name))) {
    throw UsageError(fmt::format(
        "with -p, {} needs the model's own Python; name the model with -m, and leave out --runtime",
        has_inputs ? "--inputs" : "--images"));
  }
  if (has_inputs && exported.images > 0)
    throw UsageError("--inputs has the prompt's pictures already; leave out --images");
  if (!exported.image_size.empty() && exported.images == 0)
    throw UsageError("--image-size is of a prompt's pictures; say how many with --images");
  if (!model.source.file) {
    if (model.name.empty()) throw UsageError("-p needs a language model; name one with -m");
    exported.generation = true;
    exported.context = generation.least_context();
  } else if (fs::is_regular_file(*model.source.file) && !model.source.is_gguf &&
             model.source.file->extension() != ".onnx") {
    throw UsageError(model.source.file->string() +
                     " does not generate text, as one file holds one forward pass; leave out -p, "
                     "or name the model with -m");
  }
}

void complete_training(const CLI::App& app, ModelRequest& model) {
  if (app.count("--train") == 0 || !app["--train"]->as<bool>()) {
    if (app.count("--optimizer") > 0) throw UsageError("--optimizer is for training; add --train");
    return;
  }
  model.training.emplace();
  if (app.count("--optimizer") > 0)
    model.training->optimizer = app["--optimizer"]->as<std::string>();
  if (model.source.is_gguf) throw UsageError("llama.cpp does not train; leave out --train");
  if (model.generates())
    throw UsageError("--train does not go with -p; --seq-len sets the tokens of a sample");
  for (const std::string flag : {"--ops", "--tensors", "--trace", "--backward"}) {
    const CLI::Option* option = app.get_option_no_throw(flag);
    if (option != nullptr && option->count() > 0)
      throw UsageError(flag + " explains a pass in eval mode, and does not go with --train");
  }
}

void complete_pytorch(const CLI::App& app, const std::string& runtime, ProfileRequest& request) {
  ModelSource& source = request.model.source;
  source.device = request.host.device;
  bool compiles = runtime == aoti_name;
  if (source.file && fs::is_directory(*source.file)) {
    const Texts names = layer_file_names(*source.file);
    const std::string own = names.empty() ? runtime : runtime_of_file(names[0]);
    if (!runtime.empty() && own != runtime) {
      throw UsageError(
          fmt::format("{} holds layers for {}; leave out --runtime, or give the whole model",
                      source.file->string(), own));
    }
    compiles = own == aoti_name;
  } else if (source.file && runtime == eager_name) {
    throw UsageError(source.file->string() +
                     " has no Python to run; name the model with -m, or leave out --runtime");
  } else if (!runtime.empty() || !source.file) {
    source.exported.runtime = runtime.empty() ? auto_runtime_name : runtime;
    source.exported.set_device(device_kind(source.device));
  }
  for (const std::string flag : {"--ops", "--backward", "--train"}) {
    const CLI::Option* option = app.get_option_no_throw(flag);
    if (compiles && option != nullptr && option->count() > 0)
      throw UsageError(flag +
                       " is for TorchScript; a compiled layer has only one fused forward pass");
  }
}

/// Turns a folder, a URL or a repository into one GGUF file, or into a copy of its header.
void find_named_gguf(const std::string& runtime, ModelRequest& model, Console& console) {
  const std::string name = model.source.file.value_or(model.name);
  const bool is_asked = runtime == llama_cpp_name && !name.empty() && !looks_like_gguf(name) &&
                        !fs::is_regular_file(name);
  if (!is_asked && !surely_names_gguf(name)) return;
  const std::vector<NamedGguf> all = find_ggufs(name, false, console);
  if (all.empty()) {
    if (is_asked) throw UsageError(name + " has no GGUF file, and llama.cpp runs no other");
    return;
  }
  const NamedGguf& file = usual_gguf(all);
  if (all.size() > 1)
    console.note("of its " + counted(std::ssize(all), "file") + ", this is " + file.name());
  if (!model.source.file || model.name.empty()) model.name = fs::path(file.name()).filename();
  model.source.file = file.held();
  if (model.source.file) return;
  model.source.file = header_of(file, console).path;
  console.note(file.name() + " is not on this machine, so it is measured with seeded weights");
}

void complete_runtime(const CLI::App& app, ProfileRequest& request, Console& console) {
  ModelSource& source = request.model.source;
  std::string runtime = app.count("--runtime") > 0 ? app["--runtime"]->as<std::string>() : "";
  if (runtime == auto_runtime_name) runtime.clear();
  find_named_gguf(runtime, request.model, console);
  if (!source.file && looks_like_gguf(request.model.name))
    source.file = std::exchange(request.model.name, "");
  source.is_gguf = source.file && (runtime == llama_cpp_name || looks_like_gguf(*source.file));
  if (!request.degrees.empty()) {
    if (source.file || (!runtime.empty() && runtime != eager_name)) {
      throw UsageError(
          "--tensor-parallel divides the model's own Python; name a model of transformers with -m, "
          "and leave out --runtime");
    }
    runtime = eager_name;
  }
  if (!runtime.empty() && source.is_gguf != (runtime == llama_cpp_name))
    throw UsageError("llama.cpp, and no other runtime, runs a GGUF file, which you give with -M");
  for (const CLI::Option* option : app.get_options()) {
    if (option->count() == 0) continue;
    const std::string flag = option->get_name();
    if (!source.is_gguf && option->get_group() == llama_cpp_group)
      throw UsageError(flag + " is for llama.cpp, which runs a GGUF file that you give with -M");
    if (source.is_gguf &&
        std::set<std::string>{"--ops", "--tensors", "--trace", "--load-library"}.contains(flag))
      throw UsageError(flag + " is for TorchScript, and does not go with a GGUF file");
  }
  if (!source.is_gguf) {
    request.host.setup.llama_cpp.reset();
    complete_pytorch(app, runtime, request);
    return;
  }
  request.rule = request.rule.for_joint_passes();
  LlamaSettings& settings = request.host.setup.llama_cpp.value();
  complete_llama_settings(settings);
  if (settings.rpc_servers.empty()) return;
  if (app.count("--device") > 0 && !lower_case(request.host.device).starts_with("rpc"))
    throw UsageError("--rpc chooses the device; leave out -d");
  request.host.device = "RPC0";
}

/// Applies the config file, checks the flags against each other, and fills in what follows.
void complete(CLI::App& app, ProfileRequest& request, Console& console) {
  if (app.count("--config") > 0) {
    request.config = app["--config"]->as<std::string>();
    apply_config(app, request.config);
  }
  complete_runtime(app, request, console);
  complete_training(app, request.model);
  complete_generation(app, request.model);
  // A download may take longer than the default.
  if (app.count("--timeout") > 0) request.model.source.exported.timeout_s = request.host.timeout_s;
  for (const TensorSpec& spec : request.model.inputs.shapes) {
    if (request.batch_sizes.size() == 1) check_tensor_size(spec, {.batch = request.batch_sizes[0]});
  }
  if (request.model.layer_start > request.model.layer_end.value_or(limits::layers)) {
    throw UsageError("--layer-start is after --layer-end");
  }
  if (app.count("--warmup") > 0 && !app["--warmup"]->as<bool>()) {
    if (request.rule.warmup_passes > 0) {
      throw UsageError("--no-warmup and --warmup-passes contradict each other");
    }
    request.rule.warmup_passes = 0;
  }
  if (request.batch_sizes.size() > 1 && !request.model.inputs.file.empty()) {
    throw UsageError("--inputs holds a batch of one size, so -b cannot name several");
  }
  request.extras.traced = !request.trace.empty();
  ModelSource& source = request.model.source;
  if (!source.file) {
    if (request.model.name.empty()) request.model.name = default_model;
    source.exported.source = request.model.name;
    return;
  }
  if (request.model.name.empty()) {
    const fs::path path = fs::absolute(*source.file).lexically_normal();
    request.model.name = (path.has_filename() ? path : path.parent_path()).filename().string();
  }
  if (export_if_program(source)) return;
  if (fs::is_directory(*source.file) && !layer_file_names(*source.file, eager_extension).empty())
    source.is_trusted = std::exchange(source.exported.trust_remote_code, false);
  if (const Texts flags = export_flags(source.exported); !flags.empty()) {
    throw UsageError(flags[0] + " shapes an export, but -M takes a model as it is");
  }
  if (fs::is_directory(*source.file) &&
      (!source.split.at.empty() || !source.split.granularity.empty())) {
    throw UsageError("--at and --granularity cut a whole model, but " + source.file->string() +
                     " is a folder");
  }
}

struct ProfileCommand {
  ProfileRequest request;

  void define(CLI::App& app) {
    app.add_option("-o,--results-yml", request.results, "Results file; one that exists is extended")
        ->type_name("FILE")
        ->capture_default_str();
    add_config(app);
    define_model(
        app, request,
        "Samples per pass. Several, as in 1,4,16, give a file each: NAME-b1.yml and so on");
    define_generation(app, request);
    define_training(app);
    define_layers(app, request);
    define_passes(app, request);
    define_trial(app, request);
    define_machine(app, request);
    define_llama_cpp(app, request);
    define_extras(app, request);
  }

  int run(CLI::App& app, const Context& context) {
    complete(app, request, context.console);
    const char* gap = "";
    const auto show = [&](const Results& results) {
      print_result(std::exchange(gap, "\n") +
                   results_table(results, stdout_style(), {.memory = request.extras.tensors}));
    };
    return run_profile(request, show, context.console) ? 0 : 1;
  }
};

/// It becomes part of a file's name.
std::string checked_name(const std::string& flag, const std::string& name) {
  constexpr std::size_t longest = 100;
  const auto is_plain = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  if (name.empty() || name.size() > longest || !std::ranges::all_of(name, is_plain)) {
    throw UsageError(flag + " takes a name of letters, digits, '-', '_' and '.', not '" + name +
                     "'");
  }
  return name;
}

struct FleetCommand {
  fleet::FleetRequest request;

  void define(CLI::App& app) {
    add_value(app, "-o,--output", "DIR", request.folder,
              "Folder for the results; one that exists is resumed");
    add_config(app);
    define_model(app, request.profile, "Samples per pass");
    app.get_option("--batch-size")->type_name("N");
    define_generation(app, request.profile);
    define_training(app);
    define_passes(app, request.profile);
    define_machine(app, request.profile);
    define_llama_cpp(app, request.profile);
    add_rank_options(app, request.rank);
    app.add_option_function<std::string>(
           "--turns",
           [&](const std::string& name) {
             request.turns = name == "all"    ? fleet::Turns::all
                             : name == "none" ? fleet::Turns::none
                                              : fleet::Turns::on_shared_cpus;
           },
           "Which ranks of one machine take turns to measure. The others measure at once, as they "
           "will run")
        ->check(CLI::IsMember({"all", "shared-cpus", "none"}))
        ->default_str("shared-cpus");
    add_repeated(app, "--type", "NAME",
                 "This rank's device type, or HOST=NAME for any host's; may be repeated",
                 [&](const std::string& text) {
                   const std::size_t equals = text.find('=');
                   const bool is_own = equals == std::string::npos;
                   (is_own ? request.type : request.types[text.substr(0, equals)]) =
                       checked_name("--type", is_own ? text : text.substr(equals + 1));
                 });
  }

  int run(CLI::App& app, const Context& context) {
    complete(app, request.profile, context.console);
    if (request.folder.empty()) throw UsageError("fleet needs -o DIR");
    if (request.profile.batch_sizes.size() > 1) {
      throw UsageError("a fleet is profiled at one batch size; give each its own run and folder");
    }
    return context.profile_fleet(request, context.console);
  }
};

}  // namespace

void add_generation(CLI::App& app, GenerationRequest& request, bool is_profiled) {
  const auto help = [&](const std::string& text, const std::string& usual) {
    return text + "; by default " + (is_profiled ? "as profiled" : usual);
  };
  app.option_defaults()->group("Generation");
  add_tokens(app, "-p,--prompt", request.prompt, 1,
             is_profiled ? "Tokens in each prompt; by default as profiled"
                         : "Profile token generation, for prompts of up to this many tokens");
  add_tokens(app, "-n,--gen", request.gen, 1,
             help("Tokens to generate", std::to_string(default_gen)));
  add_tokens(app, "-c,--context", request.context, 2,
             help("Tokens of cache to keep room for, per user, such as 8k", "prompt + gen"));
  add_count(app, "--users", request.users, 1, limits::users, help("Conversations at once", "1"));
}

void add_host_options(CLI::App& app, HostRequest& host) {
  add_count(app, "--threads", host.setup.threads, 1, limits::threads,
            "Threads per pass; by default one per core that affinity and CPU quota allow");
  add_cpus(app, host.cpus);
  add_value(app, "--memory-budget", "SIZE", host.memory_budget_bytes,
            "Memory for all live workers, such as 2GB; by default half of what is available",
            parse_size);
  add_value(app, "--device-memory-budget", "SIZE", host.device_budget_bytes,
            "The same on a GPU; by default half of what is free there", parse_size);
  add_timeout(app, host.timeout_s);
}

void add_llama_settings(CLI::App& app, LlamaSettings& settings) {
  app.option_defaults()->group(llama_cpp_group);
  add_llama_cpp(app);
  app.add_option("--flash-attn", settings.flash_attention, "With both, a plan takes the better")
      ->check(CLI::IsMember({"on", "off", "both"}))
      ->capture_default_str();
  app.add_option("--cache-type-k", settings.cache_type_k, "Type of the keys in the cache")
      ->check(CLI::IsMember(split(cache_types, ' ')))
      ->capture_default_str();
  app.add_option("--cache-type-v", settings.cache_type_v, "And of the values")
      ->check(CLI::IsMember(split(cache_types, ' ')))
      ->capture_default_str();
  add_tokens(app, "--ubatch-size", settings.micro_batch, 1,
             "Tokens of a prompt that go through at once; a plan keeps any but the default")
      ->default_str(std::to_string(settings.micro_batch));
}

void complete_llama_settings(LlamaSettings& settings) {
  if (settings.cache_type_v.find('q') != std::string::npos) {
    if (settings.flash_attention == "off")
      throw UsageError("llama.cpp can quantise the cache's values only with flash attention on");
    settings.flash_attention = "on";
  }
}

void add_rank_options(CLI::App& app, fleet::RankOptions& rank) {
  app.option_defaults()->group("Under mpirun or srun");
  add_value(app, "--host", "NAME", rank.host,
            "This rank's name in the cluster; by default its hostname",
            std::bind_front(checked_name, "--host"));
  add_value(app, "--machine", "NAME", rank.machine,
            "Ranks that give the same name share hardware; by default those on one kernel do");
  app.add_flag("--keep-binding", rank.keep_binding,
               "Stay on the CPUs that mpirun chose, not this rank's share of the host")
      ->excludes("--cpus");
}

void add_profile_commands(Program& program) {
  program.add<ProfileCommand>("profile", "Measure each layer's time and memory");
  program.add<FleetCommand>("fleet", "Profile several hosts and their links, under mpirun or srun");
}

}  // namespace shardprof::cli
