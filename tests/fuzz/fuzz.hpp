// Each fuzzer defines `check`. It may refuse its input with an `Error`; anything else is a fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>

#include "common/error.hpp"

namespace shardprof {

void check(const std::string& input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

/// What we write, we must read back, and write again the same.
template <typename Rewrite>
void require_stable(const std::string& written, Rewrite rewrite) {
  try {
    // The first writing may replace bytes that are not UTF-8.
    const std::string again = rewrite(written);
    require(rewrite(again) == again);
  } catch (const Error& error) {
    std::fprintf(stderr, "%s\n%s", error.what(), written.c_str());
    std::abort();
  }
}

}  // namespace shardprof

// NOLINTNEXTLINE(misc-definitions-in-headers, readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  try {
    shardprof::check({data, data + size});
  } catch (const shardprof::Error&) {
    return 0;
  }
  return 0;
}
