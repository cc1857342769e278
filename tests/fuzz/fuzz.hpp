// Each fuzzer defines `check`. It may refuse its input with an `Error`; anything else is a fault.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string>
#include <sys/mman.h>
#include <unistd.h>

#include "common/error.hpp"

namespace shardprof {

void check(const std::string& input);

inline void require(bool holds) {
  if (!holds) std::abort();
}

template <typename Read>
void may_refuse(Read read) {
  try {
    read();
  } catch (const Error&) {
    return;
  }
}

/// Returns the path of a file that has this content until the next call.
inline std::string file_with(const std::string& content) {
  static const int file = ::memfd_create("input", MFD_CLOEXEC);
  require(::ftruncate(file, 0) == 0 &&
          ::pwrite(file, content.data(), content.size(), 0) == std::ssize(content));
  return "/proc/self/fd/" + std::to_string(file);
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
  shardprof::may_refuse([&] { shardprof::check({data, data + size}); });
  return 0;
}
