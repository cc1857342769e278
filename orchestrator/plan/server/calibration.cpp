#include "orchestrator/plan/server/calibration.hpp"

#include <fmt/format.h>

namespace shardprof {
namespace {

constexpr int calibration_version = 1;

}  // namespace

const FileKind calibration_kind{"a calibration",
                                [](const fs::path& /*path*/, const std::string& start) {
                                  return start.find("\nrequest_time:") != std::string::npos;
                                }};

double Calibration::factor_at(const std::vector<Point>& points, double size) {
  if (points.empty()) return 1;
  const auto above = std::ranges::lower_bound(points, size, {}, &Point::size);
  if (above == points.begin()) return above->factor;
  const Point& below = *std::prev(above);
  if (above == points.end()) return below.factor;
  return std::lerp(below.factor, above->factor, (size - below.size) / (above->size - below.size));
}

std::string Calibration::setting_of(const std::vector<Results>& profiles) {
  std::set<std::string> all;
  for (const Results& one : profiles) {
    all.insert(fmt::format("{} in {} on {}", one.settings.runtime.value_or(torchscript_name),
                           one.settings.quantisation.value_or(one.dtype),
                           one.system.accelerator.value_or(one.system.cpu.value_or("a CPU"))));
  }
  return join(std::vector(all.begin(), all.end()), "; ");
}

bool Calibration::covers(const std::vector<Results>& profiles) const {
  const std::vector<std::string> own = split(setting, ';');
  return std::ranges::all_of(split(setting_of(profiles), ';'), [&](const std::string& one) {
    return std::ranges::count(own, trim(one), trim) > 0;
  });
}

Calibration read_calibration(const std::string& path) {
  return yaml::in_file(path, [&] {
    const yaml::Node root = read_document(read_file(path), calibration_version);
    if (root.find("server") == nullptr && root.find("request_time") == nullptr)
      throw yaml::BadValue(0, "this is not what `shardprof verify --server --calibrate` writes");
    auto found = from_yaml<Calibration>(root);
    for (auto* points : {&found.prefill, &found.decode})
      std::ranges::stable_sort(*points, {}, &Calibration::Point::size);
    return found;
  });
}

std::string calibration_text(const Calibration& calibration) {
  yaml::Node root;
  root.set("format_version", yaml::integer(calibration_version));
  root.update(to_yaml(calibration));
  return write_document(root);
}

}  // namespace shardprof
