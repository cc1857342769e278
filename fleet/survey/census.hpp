// What a fleet's run has found out about its hosts. It is kept in the folder's hosts.yml, which
// docs/formats.md describes, so that a run that resumes gives each host the type that it had.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace shardprof::fleet {

struct HostRecord {
  std::string name;
  /// The type that its hardware and settings make it, or that it was given.
  std::string kind;
  bool is_given = false;
  /// That, unless it has proved to be faster or slower than the others. Empty until it is decided.
  std::string type;
  std::optional<double> common_s;  // what the layers that all of its kind measure take on it
  double memory_bytes = 0;
};

struct Link {
  std::string from;
  std::string to;
  double bytes_per_s = 0;
  double latency_s = 0;
};

struct Census {
  std::vector<HostRecord> hosts;  // those of this run come first, by rank
  std::vector<Link> links;
  std::map<std::string, std::string> written;  // the hash of each file that sums the run up
};

/// Throws `BadValue`.
Census parse_census(const std::string& text);
std::string census_text(const Census& census);

}  // namespace shardprof::fleet
