#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace shardprof {

/// A kernel file of "key: value" lines, such as /proc/meminfo. A file that is absent has no keys.
class ProcFile {
 public:
  explicit ProcFile(const std::string& path, char separator = ':');

  /// The first value of that key.
  std::optional<std::string> text(const std::string& key) const;
  /// A value that is a number of bytes, or of kibibytes if it ends in "kB". Throws if it is absent.
  std::uint64_t bytes(const std::string& key) const;

  /// The same, summed over all the lines of a file that have the key.
  static std::uint64_t total_bytes(const std::string& path, const std::string& key);

 private:
  std::string path_;
  std::map<std::string, std::string> values_;
};

}  // namespace shardprof
