#pragma once

#include <string>

namespace shardprof {

/// What a stream can show.
struct Style {
  bool terminal = false;
  bool colour = false;
  bool unicode = false;
  int columns = 0;  // 0 if it is not a terminal

  /// Honours NO_COLOR, TERM=dumb and the locale's encoding.
  static Style of(int fd);

  std::string bold(const std::string& text) const { return paint("1", text); }
  std::string red(const std::string& text) const { return paint("1;31", text); }
  std::string yellow(const std::string& text) const { return paint("1;33", text); }
  std::string cyan(const std::string& text) const { return paint("36", text); }

  /// `width` cells, of which that fraction is filled.
  std::string bar(double fraction, int width) const;

 private:
  std::string paint(const char* code, const std::string& text) const;
};

/// With control characters replaced, so that text from a file cannot drive the terminal.
std::string printable(std::string text);

}  // namespace shardprof
