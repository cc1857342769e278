#include "orchestrator/io/yaml_dialects.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>

namespace shardprof::yaml {
namespace {

/// JSON escapes a character beyond 16 bits as two halves, which YAML does not know.
std::string with_yaml_escapes(const std::string& document) {
  const std::size_t start = document.find_first_not_of(" \t\r\n\xEF\xBB\xBF");
  if (start == std::string::npos || document[start] != '{') return document;
  const auto unit_at = [&](std::size_t at) {
    unsigned unit = 0;
    if (at + 6 <= document.size() && document.compare(at, 2, "\\u") == 0) {
      std::from_chars(&document[at + 2], &document[at + 6], unit, 16);
    }
    return unit;
  };
  std::string text;
  for (std::size_t at = 0; at < document.size();) {
    if (unit_at(at) >> 10 == 0x36 && unit_at(at + 6) >> 10 == 0x37) {
      text +=
          fmt::format("\\U{:08x}", 0x10000 + (unit_at(at) % 1024 << 10) + unit_at(at + 6) % 1024);
      at += 12;
    } else {
      const std::size_t count = document[at] == '\\' ? 2 : 1;
      text.append(document, at, count);
      at += count;
    }
  }
  return text;
}

/// yaml-cpp does not take a carriage return alone for a line break.
std::string with_line_feeds(std::string document) {
  if (document.find('\n') == std::string::npos) std::ranges::replace(document, '\r', '\n');
  return document;
}

}  // namespace

std::string for_yaml_cpp(const std::string& document) {
  return with_yaml_escapes(with_line_feeds(document));
}

}  // namespace shardprof::yaml
