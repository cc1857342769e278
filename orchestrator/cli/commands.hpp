// How a command is declared, and the kinds of flag that several have.
//
// A command is a struct. Its `define` declares each flag once, and `--help`, config files, the
// reference and the completions follow from that. Its `run` checks the flags against each other,
// calls the function that does the work, prints, and returns the exit status.
#pragma once

#include <CLI/CLI.hpp>

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/cli/command_line.hpp"

namespace shardprof::cli {

using Texts = std::vector<std::string>;

struct Program {
  CLI::App& app;
  const Context& context;
  std::function<int()> chosen;

  template <typename Command>
  void add(const char* name, const char* help) {
    const auto command = std::make_shared<Command>();
    CLI::App* flags = app.add_subcommand(name, help);
    command->define(*flags);
    flags->callback([this, command, flags] {
      chosen = [this, command, flags] { return command->run(*flags, context); };
    });
  }
};

void add_tune_command(Program& program);
void add_profile_commands(Program& program);
void add_results_commands(Program& program);
void add_plan_commands(Program& program);
void add_model_commands(Program& program);
void add_reference_command(Program& program);

using TakeText = std::function<void(const std::string&)>;

/// `type` stands for the value in the help. It also tells a config file what the flag takes.
CLI::Option* add_flag(CLI::App& app, const std::string& flags, const char* type,
                      const std::string& help, const TakeText& take);
/// One that may be repeated, with one value each time.
CLI::Option* add_repeated(CLI::App& app, const std::string& flags, const char* type,
                          const std::string& help, const TakeText& take);

/// Lets a repeated one take several values with commas between them, and spaces after those.
CLI::Option* with_commas(CLI::Option* option);

template <typename Target, typename Parse = std::identity>
CLI::Option* add_value(CLI::App& app, const std::string& flags, const char* type, Target& target,
                       const std::string& help, const Parse& parse = {}) {
  return add_flag(app, flags, type, help,
                  [&target, parse = std::decay_t<Parse>(parse)](const std::string& text) {
                    target = parse(text);
                  });
}

/// In decimal: CLI11's own conversion would read 010 as eight.
int parse_count(const std::string& flags, const std::string& text, int least, int most);

template <typename Target>
CLI::Option* add_count(CLI::App& app, const std::string& flags, Target& target, int least, int most,
                       const std::string& help) {
  CLI::Option* option = add_value(app, flags, "N", target, help, [=](const std::string& text) {
    return parse_count(flags, text, least, most);
  });
  if constexpr (std::is_same_v<Target, int>) {
    if (target >= least) option->default_str(std::to_string(target));
  }
  return option;
}

int parse_token_count(const std::string& flags, const std::string& text, int least);

/// A count of tokens, which may be written as 8k.
template <typename Target>
CLI::Option* add_tokens(CLI::App& app, const std::string& flags, Target& target, int least,
                        const std::string& help) {
  return add_value(app, flags, "N", target, help,
                   [=](const std::string& text) { return parse_token_count(flags, text, least); });
}

double parse_seconds(const std::string& flag, const std::string& text);
void add_timeout(CLI::App& app, double& seconds);
void add_timeout(CLI::App& app, std::optional<double>& seconds, const std::string& help);
void add_cpus(CLI::App& app, std::optional<Cpus>& cpus);
void add_format(CLI::App& app, std::string& format, const Texts& formats);
void add_libraries(CLI::App& app, Texts& libraries);
void add_llama_cpp(CLI::App& app);
/// These are the flags for the threads, the CPUs, the budgets and the timeout.
void add_host_options(CLI::App& app, HostRequest& host);
/// They get a group of their own, which has --llama-cpp too.
void add_llama_settings(CLI::App& app, LlamaSettings& settings);
void complete_llama_settings(LlamaSettings& settings);
void add_inputs(CLI::App& app, std::vector<TensorSpec>& shapes, std::string& file,
                const std::string& of);
void add_export_options(CLI::App& app, ExportOptions& options);
/// `is_profiled` says that the command reads a profile, whose values are the defaults.
void add_generation(CLI::App& app, GenerationRequest& request, bool is_profiled);
void add_split_options(CLI::App& app, SplitOptions& options);
void add_rank_options(CLI::App& app, fleet::RankOptions& rank);

inline Style stdout_style() { return Style::of(STDOUT_FILENO); }

}  // namespace shardprof::cli
