// A file that is replaced whole or not at all, by one run at a time.
//
// The new contents go into a private draft beside the file, which is then renamed over it. The
// draft's name is fixed, so it doubles as the lock, and the next save reuses one that a killed run
// has left.
#pragma once

#include <functional>
#include <string>

#include "orchestrator/io/files.hpp"

namespace shardprof {

class OutputFile {
 public:
  /// Creates missing folders and follows links. Throws now if the file could not be written.
  explicit OutputFile(const fs::path& path);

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
