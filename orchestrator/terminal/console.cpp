#include "orchestrator/terminal/console.hpp"

#include <unistd.h>

#include <cstdio>

#include "common/error.hpp"

namespace shardprof {
namespace {

constexpr const char* erase_line = "\r\x1b[K";

}  // namespace

Console::Console() : style_(Style::of(STDERR_FILENO)) {}

void Console::note(const std::string& text) { print("", text); }

void Console::warning(const std::string& text) {
  if (warnings_.insert(text).second) print(style_.yellow("warning:") + " ", text);
}

void Console::error(const std::string& text) { print(style_.red("error:") + " ", text); }

void Console::set_status(const std::string& line) {
  std::fputs((erase_line + line).c_str(), stderr);
  has_status_ = true;
}

void Console::clear_status() {
  if (has_status_) std::fputs(erase_line, stderr);
  has_status_ = false;
}

void Console::print(const std::string& label, const std::string& text) {
  clear_status();
  std::fputs((label + printable(speaker_ + text) + "\n").c_str(), stderr);
}

void print_result(const std::string& text) {
  const bool written =
      std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0;
  // A reader that has seen enough, such as `head`, is no failure.
  if (!written && errno != EPIPE) throw os_error("cannot write the output");
}

}  // namespace shardprof
