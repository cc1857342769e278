#pragma once

#include <cerrno>
#include <stdexcept>
#include <string>
#include <system_error>

namespace shardprof {

/// A failure to tell the user about, in one line that names the thing, the cause and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The command line itself is wrong: exit status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// TorchScript keeps only the text of what an operator throws.
inline bool is_out_of_memory(const std::string& cause) {
  return cause.find("out of memory") != std::string::npos ||
         cause.find("_STATUS_ALLOC_FAILED") != std::string::npos;
}

/// The error for a system call that has just failed: "`action`: what errno says".
inline Error os_error(const std::string& action) {
  const int code = errno;
  return Error{action + ": " + std::generic_category().message(code)};
}

}  // namespace shardprof
