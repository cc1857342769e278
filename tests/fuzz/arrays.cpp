#include <sys/mman.h>

#include "common/array_file.hpp"
#include "common/os.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const UniqueFd file(::memfd_create("arrays", 0));
  require(::write(file.get(), input.data(), input.size()) == std::ssize(input));
  std::vector<char> data;
  read_arrays("/proc/self/fd/" + std::to_string(file.get()),
              [&](const std::string& /*name*/, const NpyHeader& header) {
                // No compression that we read shrinks data further than this.
                require(header.tensor.bytes <= input.size() * 2000);
                data.resize(header.tensor.bytes);
                return std::span(data);
              });
}
