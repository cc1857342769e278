#include "orchestrator/cli/report_flag.hpp"

#include "common/text.hpp"
#include "orchestrator/report/html_report.hpp"

namespace shardprof::cli {

CLI::Option* ReportFlag::define(CLI::App& app, const std::string& help) {
  return add_value(app, "--html", "FILE", path_, help);
}

void ReportFlag::open(const std::vector<fs::path>& inputs) {
  if (!is_given()) return;
  refuse_to_overwrite("--html", path_, inputs);
  file_.emplace(path_, html::page_kind);
}

void ReportFlag::write(const std::function<std::string(const Texts&)>& page, Console& console) {
  if (!file_) return;
  file_->replace(page(console.take_warnings()));
  console.note("wrote " + path_);
}

html::PlanNotes how_to_verify(const Texts& arguments) {
  return {.verify_command = "shardprof plan " + join(arguments, " ", shell_word) +
                            " --format json > plan.json\nshardprof verify --plan plan.json"};
}

}  // namespace shardprof::cli
