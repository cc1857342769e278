// Writing a command's output without destroying anything else.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "orchestrator/base/files.hpp"

namespace shardprof {

/// Throws `UsageError` if `output` is one of the `inputs` under any name or link. `flag` is how
/// the user named it. Empty paths are passed over.
void refuse_to_overwrite(const std::string& flag, const fs::path& output,
                         const std::vector<fs::path>& inputs);

struct FileKind {
  const char* name = nullptr;  // "an HTML page"
  /// `start` has the file's first few kilobytes, which are not all white space.
  bool (*matches)(const fs::path& path, const std::string& start) = nullptr;
};

// A file that is replaced whole or not at all, by one run at a time.
//
// The new contents go into a private draft beside the file, which is then renamed over it. The
// draft's name is fixed, so it doubles as the lock, and the next save reuses one that a killed run
// has left.

class OutputFile {
 public:
  /// Creates missing folders and follows links. Throws now if the file could not be written, or
  /// holds something other than a `kind`.
  OutputFile(const fs::path& path, const FileKind& kind);

  /// As the kind, where the caller has itself made sure of what the old file holds.
  static constexpr FileKind read_first{};

  const fs::path& path() const { return path_; }

  /// No other run replaces the file from the call of `make_contents` on, so that may read it.
  void update(const std::function<std::string()>& make_contents) const;
  void replace(const std::string& contents) const {
    update([&] { return contents; });
  }

 private:
  fs::path path_;
};

}  // namespace shardprof
