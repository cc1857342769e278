#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/text.hpp"

namespace shardprof {

/// "a, b, c and 9 more", without repeats: enough for one line.
inline std::string name_list(const std::vector<std::string>& names) {
  constexpr std::size_t most_shown = 3;
  std::vector<std::string> distinct;
  for (const std::string& name : names) {
    if (std::ranges::find(distinct, name) == distinct.end()) distinct.push_back(name);
  }
  const std::size_t hidden = distinct.size() - std::min(distinct.size(), most_shown);
  distinct.resize(distinct.size() - hidden);
  return join(distinct, ", ") + (hidden > 0 ? " and " + std::to_string(hidden) + " more" : "");
}

}  // namespace shardprof
