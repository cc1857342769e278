// `tune`.

#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/report_flag.hpp"
#include "orchestrator/report/plan_view.hpp"
#include "orchestrator/report/tune_view.hpp"

namespace shardprof::cli {
namespace {

struct TuneCommand {
  TuneRequest request;
  std::string format = "table";
  ReportFlag page;

  void define(CLI::App& app) {
    app.add_option("models", request.models,
                   "GGUF files, folders of them, URLs or OWNER/REPO[:QUANT]; or one model of "
                   "transformers")
        ->required()
        ->take_all()
        ->type_name("MODEL");
    add_flag(app, "--min-speed", "N",
             "Recommend the most bits that give each user so many tokens a second",
             [&](const std::string& text) {
               request.least_tokens_per_s = parse_number(text).value_or(-1);
               if (request.least_tokens_per_s < 0)
                 throw UsageError("--min-speed takes tokens a second, such as 15, not " + text);
             })
        ->default_str("10");
    add_format(app, format, {"table", "json", llama_cpp_name, "device-map"});
    page.define(app);
    app.add_flag("--verify", request.verifies,
                 "Run the recommended flags, if the file is on this machine");
    add_value(app, "-o,--output", "DIR", request.output,
              "A new or empty folder for the recommended file's results and a cluster file");
    app.add_flag("--force", request.force, "List the files and measure them again");
    add_count(app, "-i,--iterations", request.iterations, 1, limits::iterations,
              "Exactly this many timed passes; by default a few of a prompt, and more of a token");

    add_generation(app, request.generation, false);
    app.get_option("--prompt")->description("Tokens in each prompt; by default 512");
    app.get_option("--context")
        ->description("Tokens of cache for each user, such as 32k; by default as many as fit");

    app.option_defaults()->group("Machine");
    with_commas(add_repeated(app, "-d,--device", "NAME,...",
                             "Use only these GPUs beside the CPU, or none; by default all",
                             [&](const std::string& name) { request.devices.push_back(name); }));
    add_value(app, "--memory", "SIZE", request.memory_bytes,
              "That the CPU may use, such as 24GB; by default this machine's", parse_size);
    add_value(app, "--reserve", "SIZE", request.reserve_bytes,
              "To leave free on each device whose memory was detected; by default 1GiB",
              parse_size);
    add_host_options(app, request.host);

    add_llama_settings(app, request.host.setup.llama_cpp.emplace());
    with_commas(add_repeated(app, "--rpc", "HOST:PORT,...",
                             "Use the devices of these rpc-servers too",
                             [&](const std::string& text) {
                               const std::string address = parse_rpc_address(text);
                               if (std::ranges::count(request.servers, address) == 0)
                                 request.servers.push_back(address);
                             }));
    app.add_flag("!--no-mmproj", request.has_projector,
                 "Leave out the projector for images and sound, and its memory");
  }

  std::string consumer_text(const Tuning& tuning, Console& console) const {
    for (const std::string& line :
         split(tuning.verdict ? verify_table(*tuning.verdict, {}) : "", '\n')) {
      if (!line.empty()) console.note(line);
    }
    if (tuning.device_map) return tuning.device_map->for_consumer(format).text;
    const TunedFile& best = tuning.files[tuning.recommended];
    console.note("these flags are for " + best.file.name() + ", which should give " +
                 token_rate_text(best.tokens_per_s()));
    return best.flags + "\n";
  }

  int run(CLI::App& /*app*/, const Context& context) {
    Console& console = context.console;
    complete_llama_settings(request.host.setup.llama_cpp.value());
    const Generation asked =
        settle(request.generation, {.prompt = default_prompt, .gen = default_gen});
    check_users_of_llama_cpp(asked);
    if (const auto& folder = request.output;
        folder && fs::exists(*folder) && !(fs::is_directory(*folder) && fs::is_empty(*folder)))
      throw UsageError(folder->string() + " is not an empty folder; give -o a new one");
    if (format != "table" && format != "json") request.consumer = format;
    page.open({request.models.begin(), request.models.end()});
    const Tuning tuning = tune(request, console);
    if (tuning.device_map) {
      std::ranges::for_each(tuning.device_map->for_consumer("device-map").warnings,
                            warnings_to(console));
    }
    print_result(format == "table"  ? tune_table(tuning, stdout_style())
                 : format == "json" ? tune_json(tuning)
                                    : consumer_text(tuning, console));
    page.write([&](const Texts& warnings) { return tune_page(tuning, warnings); }, console);
    if (!tuning.verify_failure.empty()) throw Error(tuning.verify_failure);
    if (const auto failed = std::ranges::count_if(tuning.files, &TunedFile::has_failed); failed > 0)
      throw Error(counted(failed, "file") + " could not be measured, and the warnings say why");
    return 0;
  }
};

}  // namespace

void add_tune_command(Program& program) {
  program.add<TuneCommand>("tune", "Say which file of a model to run here, and with which flags");
}

}  // namespace shardprof::cli
