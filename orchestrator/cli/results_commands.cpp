// `show`, `compare`, `trace` and `merge`.

#include <fmt/format.h>

#include "orchestrator/cli/commands.hpp"
#include "orchestrator/cli/report_flag.hpp"
#include "orchestrator/plan/workloads/choose.hpp"
#include "orchestrator/report/gate.hpp"
#include "orchestrator/report/html_report.hpp"
#include "orchestrator/report/quantisations.hpp"
#include "orchestrator/report/results_view.hpp"
#include "orchestrator/report/trace_totals.hpp"
#include "orchestrator/results/merge.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof::cli {
namespace {

struct ShowCommand {
  std::string file;
  std::string format = "table";
  Details details;
  ReportFlag page;
  std::string plan_file;
  std::optional<int> stages;

  void define(CLI::App& app) {
    app.add_option("results", file, "A results file")->required()->type_name("FILE");
    add_format(app, format, {"table", "json", "csv"});
    app.add_flag("--ops", details.operators, "List each row's operators too");
    app.add_flag("--memory", details.memory,
                 "List each row's memory by phase too, and its tensors");
    app.add_flag("--parts", details.parts, "Total the layers of each part, such as the encoder");
    CLI::Option* html =
        page.define(app, "Write a report with charts in place of the table")->excludes("--format");
    CLI::Option* plan = app.add_option("--plan", plan_file,
                                       "Draw this output of `plan --format json` in the report")
                            ->type_name("FILE")
                            ->needs(html);
    add_count(app, "--stages", stages, 1, limits::hosts, "Or the best plan on so many equal hosts")
        ->needs(html)
        ->excludes(plan);
  }

  void write_page(const Results& results, Console& console) {
    if (stages) {
      const auto pipeline = choose_plan({.results = {file}, .stages = stages}, console);
      const html::PlanNotes notes = how_to_verify({file, "--stages", std::to_string(*stages)});
      page.write([&](const Texts& warnings) { return html::plan_page(*pipeline, notes, warnings); },
                 console);
      return;
    }
    html::DrawnPlan plan;
    if (!plan_file.empty()) {
      plan =
          yaml::in_file(plan_file, [&] { return html::parse_plan(read_file(plan_file), results); });
      plan.notes.verify_command = "shardprof verify --plan " + shell_word(plan_file);
    }
    const Results drawn = with_quicker_attention(*results.at_degree(plan.degree));
    page.write([&](const Texts& warnings) { return html::report_page(drawn, plan, warnings); },
               console);
  }

  int run(CLI::App& /*app*/, const Context& context) {
    if (format == "csv" && details.parts && (details.operators || details.memory)) {
      throw UsageError("a CSV holds one table, so --parts cannot go with --ops or --memory");
    }
    Console& console = context.console;
    page.open({file, plan_file});
    const Results results = read_results(file);
    std::ranges::for_each(results.unused_keys, warnings_to(console));
    warn_of_absent_details(results, details, console);
    if (page.is_given()) {
      write_page(results, console);
      if (details.memory || details.operators) {
        console.warning(
            "the report lists neither each row's operators nor its memory by phase; leave out "
            "--html for those");
      }
    } else if (format == "table") {
      print_result(results_table(results, stdout_style(), details));
    } else {
      print_result(format == "json" ? results_json(results, details)
                                    : results_csv(results, details));
    }
    return 0;
  }
};

double parse_share(const std::string& flag, const std::string& text) {
  const auto percent =
      text.ends_with('%') ? parse_number(text.substr(0, text.size() - 1)) : std::nullopt;
  if (percent.value_or(-1) >= 0) return *percent / 100;
  throw UsageError(flag + " takes a percentage, such as 10%, not " + text);
}

struct CompareCommand {
  std::string before;
  std::string after;
  Texts more;
  std::optional<double> memory_bytes;
  Gate gate;
  bool ignores_drift = false;
  std::string format = "table";

  void define(CLI::App& app) {
    app.add_option("before", before, "A results file")->required()->type_name("FILE");
    app.add_option("after", after, "Another")->required()->type_name("FILE");
    app.add_option("more", more,
                   "With these, it sets the files side by side: size, speed and context")
        ->take_all()
        ->type_name("FILE");
    add_value(app, "--memory", "SIZE", memory_bytes,
              "For the longest context that fits; by default that of the profiled machine or GPU",
              parse_size);
    add_value(app, "--fail-over", "PERCENT", gate.limit,
              "Exit with 1 if the time or any memory of a layer or the total has grown by more "
              "than this, and beyond the noise",
              std::bind_front(parse_share, "--fail-over"));
    app.add_flag("--ignore-drift", ignores_drift,
                 "Put any change in time that most layers share down to the machine");
    add_flag(app, "--ignore-under", "TIME|PERCENT",
             "Do not fail for the time of a layer under this, such as 1ms or 2% of the total; by "
             "default under both 0.1ms and 1%",
             [this](const std::string& text) {
               const bool is_share = text.ends_with('%');
               gate.small_s = is_share ? unlimited : parse_duration(text);
               gate.small_share = is_share ? parse_share("--ignore-under", text) : 1;
             })
        ->needs("--fail-over");
    add_format(app, format, {"table", "json"});
  }

  int run(CLI::App& app, const Context& context) const {
    Console& console = context.console;
    if (!more.empty() && (app.count("--fail-over") > 0 || ignores_drift))
      throw UsageError("--fail-over and --ignore-drift take two files");
    std::vector<ResultsFile> files{read_with_layers(before, console),
                                   read_with_layers(after, console)};
    for (const std::string& path : more) files.push_back(read_with_layers(path, console));
    const bool is_json = format == "json";
    Comparison comparison;
    std::string text = is_json ? "{}" : "";
    if (more.empty()) {
      comparison = compare_files(files[0], files[1], ignores_drift, console);
      text = is_json ? compare_json(comparison)
                     : compare_table(comparison, before, after, stdout_style());
    }
    if (!more.empty() || memory_bytes || are_of_other_files(files[0].results, files[1].results)) {
      const SideBySide all = set_side_by_side(files, memory_bytes, console);
      text = is_json ? side_by_side_json(all, text)
                     : text + (text.empty() ? "" : "\n") + side_by_side_table(all, stdout_style());
    }
    print_result(text);
    if (app.count("--fail-over") > 0)
      refuse_regressions(comparison, gate, before, after, context.console);
    return 0;
  }
};

struct TraceCommand {
  std::string trace;
  int top = 25;
  std::string format = "table";

  void define(CLI::App& app) {
    app.add_option("trace", trace, "A Chrome trace, gzipped or not")->required()->type_name("FILE");
    add_count(app, "--top", top, 1, limits::iterations, "How many operators the table lists");
    add_format(app, format, {"table", "json"});
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    const TraceTotals totals = total_trace(trace);
    for (const std::string& warning : totals.warnings) context.console.warning(warning);
    if (totals.operators.empty()) context.console.warning(trace + " has no operators");
    print_result(format == "json" ? trace_json(totals) : trace_table(totals, top, stdout_style()));
    return 0;
  }
};

struct MergeCommand {
  Texts parts;
  std::string output;

  void define(CLI::App& app) {
    app.add_option("results", parts, "Results files of one model, machine and settings")
        ->required()
        ->take_all()
        ->type_name("FILE");
    app.add_option("-o,--output", output, "The merged file; one that exists is extended")
        ->required()
        ->type_name("FILE");
  }

  int run(CLI::App& /*app*/, const Context& context) const {
    Texts notes;
    const Results merged = merge_files(parts, output, notes);
    for (const std::string& note : notes) context.console.warning(note);
    context.console.note(fmt::format("wrote {} of {} layers to {}", merged.layer_rows.size(),
                                     merged.layers, output));
    return 0;
  }
};

}  // namespace

void add_results_commands(Program& program) {
  program.add<ShowCommand>("show", "Print a results file");
  program.add<CompareCommand>("compare", "Find what has changed between results files");
  program.add<TraceCommand>("trace", "Total the operators of a Chrome trace");
  program.add<MergeCommand>("merge", "Join partial results files");
}

}  // namespace shardprof::cli
