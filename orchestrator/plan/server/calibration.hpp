// How much longer a real server takes than the profile's layers, as `verify --server` has found.
#pragma once

#include "orchestrator/base/output_file.hpp"
#include "orchestrator/results/curves.hpp"

namespace shardprof {

struct Calibration {
  struct Point {
    int size = 1;  // It counts a prompt's tokens, or a batch's users.
    double factor = 1;

    static constexpr auto fields() {
      return std::tuple{
          field::required("size", &Point::size).within(1, limits::tokens),
          field::required("factor", &Point::factor).rounded(4).spelled(read_factor, nullptr),
      };
    }
  };

  std::string server;  // It is "vllm", "sglang", "llama.cpp", or "other".
  std::string model_name;
  std::string setting;  // It names all else that the factors hold for.
  int tensor_parallel = 1;
  int stages = 1;
  double request_s = 0;  // Each request takes this beside its passes.
  std::vector<Point> prefill;
  std::vector<Point> decode;

  /// Between the points it is linear, and beyond them level. With none it is 1.
  static double factor_at(const std::vector<Point>& points, double size);
  /// For those results.
  static std::string setting_of(const std::vector<Results>& profiles);
  bool covers(const std::vector<Results>& profiles) const;

  static constexpr std::array more_keys{"format_version"};
  static constexpr auto fields() {
    return std::tuple{
        field::required("server", &Calibration::server).one_of("vllm sglang llama.cpp other"),
        field::required("model_name", &Calibration::model_name),
        field::required("setting", &Calibration::setting),
        field::required("tensor_parallel", &Calibration::tensor_parallel)
            .within(1, limits::devices),
        field::required("stages", &Calibration::stages).within(1, limits::layers),
        field::required("request_time", &Calibration::request_s).rounded(6),
        field::required("prefill", &Calibration::prefill),
        field::required("decode", &Calibration::decode),
    };
  }
};

extern const FileKind calibration_kind;

Calibration read_calibration(const std::string& path);
std::string calibration_text(const Calibration& calibration);

}  // namespace shardprof
