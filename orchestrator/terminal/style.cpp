#include "orchestrator/terminal/style.hpp"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/text.hpp"
#include "orchestrator/io/environment.hpp"
#include "orchestrator/system/launcher.hpp"

namespace shardprof {
namespace {

bool locale_is_utf8() {
  for (const char* name : {"LC_ALL", "LC_CTYPE", "LANG"}) {
    const std::string value = lower_case(variable(name));
    if (!value.empty()) return value.find("utf") != std::string::npos;
  }
  return false;
}

}  // namespace

Style Style::of(int fd) {
  Style style;
  // mpirun gives each rank a terminal, wherever its own output goes.
  style.terminal = ::isatty(fd) != 0 && variable("TERM") != "dumb" && !find_launcher().is_mpirun;
  style.colour = style.terminal && variable("NO_COLOR").empty();
  style.unicode = locale_is_utf8();
  if (style.terminal) {
    winsize size{};
    ::ioctl(fd, TIOCGWINSZ, &size);
    style.columns = size.ws_col > 0 ? size.ws_col : 80;
  }
  return style;
}

std::string Style::bar(double fraction, int width) const {
  constexpr std::array<const char*, 9> eighths{" ", "▏", "▎", "▍", "▌", "▋", "▊", "▉", "█"};
  const long filled = std::lround(std::clamp(fraction, 0.0, 1.0) * width * 8);
  std::string cells;
  for (long cell = 0; cell < width; ++cell) {
    const long part = std::clamp(filled - 8 * cell, 0L, 8L);
    const char* ascii = part >= 4 ? "#" : " ";
    cells += unicode ? eighths.at(part) : ascii;
  }
  return cells;
}

std::string Style::paint(const char* code, const std::string& text) const {
  return colour ? std::string("\x1b[") + code + "m" + text + "\x1b[0m" : text;
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return text;
}

}  // namespace shardprof
