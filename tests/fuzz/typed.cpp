// Shapes and sizes, as typed on the command line. The first byte picks which.
#include "orchestrator/base/units.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  if (input.empty()) return;
  const std::string text = input.substr(1);
  if (input[0] % 2 == 0) {
    require(parse_size(text) <= std::uint64_t{1} << 53U);
  } else {
    require_stable(shape_text(parse_shape(text)),
                   [](const std::string& shape) { return shape_text(parse_shape(shape)); });
  }
}
