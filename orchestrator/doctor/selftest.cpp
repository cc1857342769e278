#include <cmath>
#include <fmt/format.h>
#include <unistd.h>

#include "common/error.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/doctor/checks.hpp"
#include "orchestrator/model/exporter.hpp"
#include "orchestrator/process/child.hpp"
#include "orchestrator/results/results_file.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Status = Finding::Status;
using Words = std::vector<std::string>;

// The layers of python/shardprof_export/known_model.py.
constexpr int four_products = 1;
constexpr int one_product = 2;
constexpr int activation = 3;
constexpr LayerRange short_layers{5, 12};

constexpr double bytes_tolerance = 0.02;
constexpr double time_tolerance = 0.1;

Finding compare(const std::string& topic, Status if_off, double tolerance, double found,
                double known, std::string (*format)(double), const std::string& reference) {
  return {topic, std::abs(found - known) <= tolerance * known ? Status::ok : if_off,
          fmt::format("{} against {} {} ({})", format(found), format(known), reference,
                      format_error(found, known))};
}

Finding compare_time(const std::string& topic, double found, double known,
                     const std::string& reference) {
  return compare(topic, Status::warning, time_tolerance, found, known, format_seconds, reference);
}

Finding compare_bytes(const std::string& topic, double found, double known) {
  return compare(topic, Status::failed, bytes_tolerance, found, known, format_bytes, "known");
}

class Selftest {
 public:
  Selftest(std::string device, const Words& libraries)
      : device_(std::move(device)),
        is_cuda_(device_kind(device_) == "cuda"),
        // So that a product takes milliseconds.
        size_(is_cuda_ ? 4096 : 768) {
    for (const std::string& library : libraries) flags_.push_back("--load-library=" + library);
  }

  void run(std::vector<Finding>& findings) const {
    const std::string size = std::to_string(size_);
    run_python("shardprof_export.known_model", {"save", size, layers_});
    command({"profile", "-M", layers_, "-s", size, "-b", size, "-d", device_, "-o", file_, "-i",
             "15", "--ranges",
             fmt::format("{}-{},1-{}", short_layers.first, short_layers.last, short_layers.last)});
    const Results results = read_results(file_);
    findings.push_back(
        {"version", Status::ok,
         fmt::format("shardprof {} on {}", version(), results.system.os.value_or("Linux"))});
    check_bytes(results, findings);
    check_times(results, findings);
    check_stage(findings);
    if (is_cuda_) findings.push_back(check_kernel_times());
  }

 private:
  /// Returns what it prints. Its progress and errors go to the user.
  std::string command(Words words) const {
    words.insert(words.end(), flags_.begin(), flags_.end());
    return output_of({own_program(), words, {{"XDG_CACHE_HOME", scratch_.path()}}});
  }

  void check_bytes(const Results& results, std::vector<Finding>& findings) const {
    const double matrix_bytes = 4.0 * size_ * size_;
    const Row& row = *results.layer_row(four_products);
    findings.push_back(compare_bytes("weights",
                                     row.memory.device_weights_bytes
                                         ? static_cast<double>(*row.memory.device_weights_bytes)
                                         : row.memory_mb * 1e6,
                                     4 * matrix_bytes));
    findings.push_back(compare_bytes(
        "peak", static_cast<double>(results.layer_row(activation)->memory.peak_bytes.value_or(0)),
        matrix_bytes));
  }

  void check_times(const Results& results, std::vector<Finding>& findings) const {
    const double one_s = results.layer_row(one_product)->additive_s();
    const double four_s = results.layer_row(four_products)->additive_s();
    findings.push_back(compare_time("four products", four_s, 4 * one_s, "for one, four times"));
    if (is_cuda_ || !results.is_accelerated()) {
      const std::string eager =
          run_python("shardprof_export.known_model",
                     {"time", std::to_string(size_), device_, results.settings.threads.text()});
      findings.push_back(
          compare_time("clock", four_s, parse_number(eager).value_or(0), "in eager PyTorch"));
    }
    for (const auto& [range, row] : results.range_rows) {
      if (range == short_layers && !is_cuda_) continue;  // a CPU's cache favours them together
      findings.push_back(compare_time(range == short_layers ? "short layers" : "all layers",
                                      sum_layers(results, range).stage_s, row.in_stage_s(),
                                      "run together"));
    }
  }

  /// `verify` fails if the stage's outputs are wrong.
  void check_stage(std::vector<Finding>& findings) const {
    const yaml::Node report =
        yaml::parse(command({"verify", file_, "--stages", "1", "--devices", device_,
                             "--microbatches", "10", "--format", "json"}));
    const yaml::Node& predicted = report.at("predicted").at("stages").as_list().at(0);
    const yaml::Node& measured = report.at("measured").at("stages").as_list().at(0);
    const std::string source = measured.text_or("device_bytes_from", "kernel");
    const char* key = source == "kernel" ? "peak_rss_bytes" : "peak_device_bytes";
    constexpr double tolerance = 0.05;
    findings.push_back(compare("stage memory", Status::warning, tolerance,
                               predicted.at(key).as_quantity(), measured.at(key).as_quantity(),
                               format_bytes, "by the " + source + "'s count"));
  }

  Finding check_kernel_times() const {
    const std::string size = std::to_string(size_);
    command({"profile", "-M", layers_, "-s", size, "-b", size, "-d", device_, "-o", file_, "-L",
             "1", "--ops", "1"});
    const Row row = *read_results(file_).layer_row(four_products);
    return compare_time("CUPTI", row.insight.operators.value().top.at(0).device_s, row.additive_s(),
                        "by events");
  }

  std::string device_;
  bool is_cuda_;
  int size_;
  Words flags_;
  StagingFolder scratch_{fs::temp_directory_path() /
                         fmt::format("shardprof-selftest-{}", ::getpid())};
  std::string layers_ = scratch_.path() / "layers";
  std::string file_ = scratch_.path() / "results.yml";
};

}  // namespace

std::vector<Finding> run_selftest(const std::string& device, const Words& libraries) {
  std::vector<Finding> findings;
  try {
    Selftest(device, libraries).run(findings);
  } catch (const Error& error) {
    findings.push_back({"selftest", Status::failed, error.what()});
  }
  return findings;
}

}  // namespace shardprof
