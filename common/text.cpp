#include "common/text.hpp"

#include <algorithm>
#include <map>
#include <numeric>

namespace shardprof {
namespace {

std::size_t edit_distance(const std::string& from, const std::string& to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == to[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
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

}  // namespace shardprof
