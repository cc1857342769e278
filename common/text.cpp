#include "common/text.hpp"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>
#include <utility>

namespace shardprof {
namespace {

/// Swapping two neighbours is one edit.
std::size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  std::vector<std::size_t> above;
  for (std::size_t i = 0; i < from.size(); ++i) {
    const std::vector<std::size_t> two_above = std::exchange(above, row);
    ++row[0];
    for (std::size_t j = 1; j < row.size(); ++j) {
      row[j] =
          std::min({above[j - 1] + (from[i] == to[j - 1] ? 0 : 1), above[j] + 1, row[j - 1] + 1});
      if (i > 0 && j > 1 && from[i] == to[j - 2] && from[i - 1] == to[j - 1]) {
        row[j] = std::min(row[j], two_above[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::string without_separators(std::string name) {
  std::erase_if(name, [](char c) { return c == '_' || c == '-' || c == ' ' || c == '.'; });
  return lower_case(name);
}

}  // namespace

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char letter : text) {
    if (letter == separator) {
      parts.emplace_back();
    } else {
      parts.back() += letter;
    }
  }
  return parts;
}

std::string trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return std::string(text.substr(first, text.find_last_not_of(blanks) - first + 1));
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

std::vector<std::string> nearest(const std::string& word, std::vector<std::string> candidates,
                                 std::size_t count) {
  std::map<std::string, std::size_t> distance;
  for (const std::string& candidate : candidates) {
    // A name given without its leading part is a likelier slip than any typing error.
    distance[candidate] = candidate.ends_with(word) ? 0 : edit_distance(word, candidate);
  }
  std::ranges::stable_sort(candidates, {}, [&](const std::string& name) { return distance[name]; });
  candidates.resize(std::min(count, candidates.size()));
  return candidates;
}

bool is_slip_for(const std::string& word, const std::string& name) {
  constexpr std::size_t letters_per_slip = 4;
  constexpr std::size_t most_slips = 3;
  const std::string typed = without_separators(word);
  const std::string meant = without_separators(name);
  // One other letter makes a short word another word, such as fps of ops.
  if (meant.size() < letters_per_slip && typed.size() == meant.size()) {
    return std::ranges::is_permutation(typed, meant);
  }
  return edit_distance(typed, meant) <=
         std::clamp<std::size_t>(meant.size() / letters_per_slip, 1, most_slips);
}

std::string valid_utf8(const std::string& text) {
  using nlohmann::json;
  if (std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; })) return text;
  return json::parse(json(text).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace shardprof
