// The flag --html, which several commands have.
#pragma once

#include "orchestrator/cli/commands.hpp"
#include "orchestrator/report/drawn_plan.hpp"

namespace shardprof::cli {

class ReportFlag {
 public:
  CLI::Option* define(CLI::App& app, const std::string& help = "Also write a report of the plan");
  bool is_given() const { return !path_.empty(); }

  /// Call it before the work, so that a bad path costs none. The command reads `inputs`.
  void open(const std::vector<fs::path>& inputs);
  /// Does nothing unless it is open. `page` is given the warnings so far.
  void write(const std::function<std::string(const Texts&)>& page, Console& console);

 private:
  std::string path_;
  std::optional<OutputFile> file_;
};

/// Returns the commands that run the plan which those arguments of `plan` give.
html::PlanNotes how_to_verify(const Texts& arguments);

}  // namespace shardprof::cli
