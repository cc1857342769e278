#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "common/unique_fd.hpp"

namespace shardprof {

namespace fs = std::filesystem;

/// Throws if it is past the size limit.
std::string read_file(const fs::path& path);

/// Text that changes when the file does: its size and time. Empty if there is no such file.
std::string file_stamp(const fs::path& path);

void create_folder(const fs::path& folder);

/// Excludes other runs from a folder until it is destroyed, or the process dies. It leaves no file.
class FolderLock {
 public:
  /// `while_waiting` is called now and then for as long as another run holds the lock.
  explicit FolderLock(const fs::path& folder, const std::function<void()>& while_waiting = {});

  /// False on a file system that has no such locks.
  bool held() const { return held_; }

 private:
  UniqueFd folder_;
  bool held_ = false;
};

/// A file that is replaced whole or not at all, by one run at a time.
class OutputFile {
 public:
  /// Creates missing folders and follows links. Throws now if the file could not be written.
  explicit OutputFile(const fs::path& path);

  const fs::path& path() const { return path_; }
  FolderLock lock() const { return FolderLock(path_.parent_path()); }
  void replace(const std::string& contents, const FolderLock& lock) const;

 private:
  fs::path path_;
};

}  // namespace shardprof
