#pragma once

#include "orchestrator/io/files.hpp"

namespace shardprof {

/// A private folder in which to build something before it is moved into place. It is removed with
/// this object; what a killed run left under the same name is removed first.
class StagingFolder {
 public:
  explicit StagingFolder(fs::path path) : path_(std::move(path)) {
    fs::remove_all(path_);
    create_folder(path_);
    std::error_code no_modes;
    fs::permissions(path_, fs::perms::owner_all, no_modes);
  }
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

}  // namespace shardprof
