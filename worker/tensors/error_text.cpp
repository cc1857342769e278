#include "worker/tensors/error_text.hpp"

#include <algorithm>
#include <new>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

constexpr std::size_t longest_cause = 600;

/// "RuntimeError: ..." or "builtins.ValueError: ...", with which a TorchScript traceback ends.
bool names_an_exception(const std::string& line) {
  const std::size_t colon = line.find(": ");
  if (colon == std::string::npos || line.find(' ') < colon) return false;
  const std::string type = line.substr(0, colon);
  return type.ends_with("Error") || type.ends_with("Exception");
}

/// The first line of a backtrace, a source excerpt, or a list of every backend or overload.
bool starts_an_appendix(const std::string& line) {
  return line.starts_with("Exception raised from") || line.starts_with("frame #") ||
         line.starts_with("C++ CapturedTraceback") || line.starts_with("  File \"") ||
         line.starts_with("Serialized   File") || line.starts_with("Here are some suggestions") ||
         line.starts_with("Could not find any similar ops") || line.starts_with("CPU: registered");
}

}  // namespace

std::string cause_of(const std::exception& error) {
  if (dynamic_cast<const Error*>(&error) != nullptr) return error.what();
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) return "out of memory";

  std::vector<std::string> lines = split(error.what(), '\n');
  const auto last = std::find_if(lines.rbegin(), lines.rend(), names_an_exception);
  if (last != lines.rend()) lines.erase(lines.begin(), last.base() - 1);
  lines.erase(std::ranges::find_if(lines, starts_an_appendix), lines.end());
  std::erase_if(lines, [](const std::string& line) { return trim(line).empty(); });

  std::string cause = join(lines, " ", trim);
  for (const std::string_view noise : {"builtins.", "RuntimeError: "}) {
    if (cause.starts_with(noise)) cause.erase(0, noise.size());
  }
  if (cause.size() > longest_cause) {
    cause.resize(std::min(cause.rfind(' ', longest_cause), cause.size()));
    cause += " ...";
  }
  return cause.empty() ? "an error with no message" : cause;
}

}  // namespace shardprof
