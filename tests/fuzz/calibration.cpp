#include "orchestrator/plan/server/calibration.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const Calibration calibration = read_calibration(file_with(input));
  for (const double size : {1.0, 3.0, 100.0, 1e6}) {
    require(Calibration::factor_at(calibration.prefill, size) > 0 &&
            Calibration::factor_at(calibration.decode, size) > 0);
  }
}
