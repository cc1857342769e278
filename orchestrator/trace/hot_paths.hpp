// Classes of operators, and what to do about each.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace shardprof {

/// By the operator's or kernel's name. The module tells the products of an unfused attention, and
/// the indexing of an expert router, from others.
std::string classify_operator(const std::string& name, const std::string& module = "");

struct HotPath {
  std::string kind;
  std::string title;
  std::string advice;
  double seconds = 0;
  double share = 0;
};

/// The classes that took any time, the longest first.
std::vector<HotPath> find_hot_paths(const std::map<std::string, double>& seconds_by_kind);

}  // namespace shardprof
