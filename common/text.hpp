#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

namespace shardprof {

template <typename Range, typename ToText = std::identity>
std::string join(const Range& items, std::string_view separator, ToText to_text = {}) {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    if (!first) text += separator;
    text += to_text(item);
    first = false;
  }
  return text;
}

/// Keeps empty parts, so the result is never empty.
std::vector<std::string> split(std::string_view text, char separator);

std::string trim(std::string_view text);

/// Lower-cases ASCII letters only, in any locale.
std::string lower_case(std::string text);

/// The up to `count` candidates that take the fewest edits to reach from `word`, nearest first.
std::vector<std::string> nearest(const std::string& word, std::vector<std::string> candidates,
                                 std::size_t count);

/// Whether `word` is so like `name` that it must be a slip for it.
bool is_slip_for(const std::string& word, const std::string& name);

/// With each byte that is not UTF-8 replaced.
std::string valid_utf8(const std::string& text);

}  // namespace shardprof
