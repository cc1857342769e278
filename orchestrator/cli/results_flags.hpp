// The flags of `show`, `compare`, `trace`, `merge` and `convert`.
#pragma once

#include "orchestrator/cli/flag_kinds.hpp"

namespace shardprof::cli {

inline void define(CLI::App& app, ShowCommand& command) {
  app.add_option("results", command.results, "A results file")->required()->type_name("FILE");
  add_format(app, command.format, {"table", "json", "csv"});
  app.add_flag("--ops", command.operators, "List each row's operators too");
  app.add_flag("--memory", command.memory, "List each row's memory by phase too, and its tensors");
  CLI::Option* html =
      app.add_option("--html", command.html, "Write a report with charts in place of the table")
          ->type_name("FILE")
          ->excludes("--format");
  CLI::Option* plan = app.add_option("--plan", command.plan,
                                     "Draw this output of `plan --format json` in the report")
                          ->type_name("FILE")
                          ->needs(html);
  add_count(app, "--stages", command.stages, 1, limits::hosts,
            "Or the best plan on so many equal hosts")
      ->needs(html)
      ->excludes(plan);
}

inline void finish(CLI::App& /*app*/, ShowCommand& command) {
  if (!command.html.empty()) check_distinct("--html", command.html, command.results);
}

inline void define(CLI::App& app, CompareCommand& command) {
  app.add_option("before", command.before, "A results file")->required()->type_name("FILE");
  app.add_option("after", command.after, "Another")->required()->type_name("FILE");
  const auto set_limit = [&](const std::string& text) {
    const auto percent =
        text.ends_with('%') ? parse_number(text.substr(0, text.size() - 1)) : std::nullopt;
    if (percent.value_or(-1) < 0)
      throw UsageError("--fail-over takes a percentage, such as 10%, not " + text);
    command.fail_over = *percent / 100;
  };
  app.add_option_function<std::string>(
         "--fail-over", set_limit,
         "Exit with 1 if a layer or the total has grown by more than this, and beyond the noise")
      ->type_name("PERCENT");
  add_format(app, command.format, {"table", "json"});
}

inline void define(CLI::App& app, TraceCommand& command) {
  app.add_option("trace", command.trace, "A Chrome trace, gzipped or not")
      ->required()
      ->type_name("FILE");
  add_count(app, "--top", command.top, 1, limits::iterations, "How many operators the table lists");
  add_format(app, command.format, {"table", "json"});
}

inline void define(CLI::App& app, MergeCommand& command) {
  app.add_option("results", command.parts, "Results files of one model, machine and settings")
      ->required()
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
      ->type_name("FILE");
  app.add_option("-o,--output", command.output, "The merged file; one that exists is extended")
      ->required()
      ->type_name("FILE");
}

inline void add_amount(CLI::App& app, const std::string& flag, std::optional<double>& target,
                       const std::string& help) {
  const auto assign = [&target, flag](const std::string& text) {
    target = parse_number(text);
    if (target.value_or(-1) < 0)
      throw UsageError(flag + " takes a number with no unit, not " + text);
  };
  app.add_option_function<std::string>(flag, assign, help)->type_name("N");
}

inline void define(CLI::App& app, ConvertCommand& command) {
  using Target = ConvertCommand::Target;
  const auto add_target = [&](const char* name, Target target, const std::string& output_flag,
                              const std::string& output, const char* help) {
    CLI::App* sub = app.add_subcommand(name, help);
    sub->add_option("-i,--results-yml", command.results, "A results file with every layer")
        ->type_name("FILE")
        ->capture_default_str();
    const bool extends = target != Target::pipedream;
    sub->add_option("-o,--output" + output_flag, command.output,
                    extends ? "The file to extend or create" : "The file to write")
        ->type_name("FILE")
        ->default_str(output);
    if (extends) sub->add_flag("-f,--overwrite", command.overwrite, "Replace an entry that exists");
    sub->callback([&command, target, output] {
      command.target = target;
      if (command.output.empty()) command.output = output;
    });
    return sub;
  };
  app.require_subcommand(0, 1);
  add_target("models", Target::models, ",--models-yml", "models.yml",
             "Add the model to PipeEdge's models file");
  CLI::App* types = add_target("device-types", Target::device_types, ",--dev-types-yml",
                               "device_types.yml", "Add the times to PipeEdge's device types file");
  types->add_option("type", command.type.name, "Name of the device type")->required();
  add_amount(*types, "--dev-type-mem", command.type.memory_mb,
             "Also -dtm. Memory in MB of 2^20 bytes; a new type needs it");
  add_amount(*types, "--dev-type-bw", command.type.bandwidth_mbps,
             "Also -dtb. Bandwidth in Mbps of 2^20 bits; a new type needs it");
  add_target("pipedream", Target::pipedream, "", "graph.txt", "Write PipeDream's graph");
}

inline void finish(CLI::App& app, ConvertCommand& command) {
  if (app.got_subcommand("device-types") && trim(command.type.name).empty()) {
    throw UsageError("the device type needs a name");
  }
  if (app.get_subcommands().empty()) {
    throw UsageError("convert needs one of models, device-types and pipedream");
  }
  check_distinct("-o", command.output, command.results);
}

/// PipeEdge has two flags of several letters behind one dash, which CLI11 would read as `-d tm`.
inline Texts with_long_flags(Texts arguments) {
  if (arguments.empty() || arguments[0] != "convert") return arguments;
  for (std::string& word : arguments) {
    const std::string flag = word.substr(0, word.find('='));
    if (flag == "-dtm") word.replace(0, flag.size(), "--dev-type-mem");
    if (flag == "-dtb") word.replace(0, flag.size(), "--dev-type-bw");
  }
  return arguments;
}

}  // namespace shardprof::cli
