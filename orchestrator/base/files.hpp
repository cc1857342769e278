// Reading files, and replacing them whole.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>

#include "common/os.hpp"

namespace shardprof {

/// Empty if it is not set.
inline std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

namespace fs = std::filesystem;

void read_in_pieces(const fs::path& path, const std::function<void(std::string_view)>& take);

/// Throws if it is past the size limit.
std::string read_file(const fs::path& path);

/// False, with `errno` set, if it cannot.
bool write_all(int fd, std::string_view bytes);

/// Text that changes when the file does: its size and time. Empty if there is no such file.
std::string file_stamp(const fs::path& path);

/// With a leading "~/" replaced, as a shell would pass it on.
std::string expand_home(const std::string& text);

void create_folder(const fs::path& folder);

/// Waits until no other run has the file locked, and keeps it so until it is closed. It does
/// nothing on a file system without such locks. Throws `Interrupted` from a wait of over half a
/// second, so an interrupted run can still save.
void lock_exclusively(int fd);

/// The descriptor holds the lock.
[[nodiscard]] UniqueFd lock_folder(const fs::path& folder);

// A file that is replaced whole or not at all, by one run at a time.
//
// The new contents go into a private draft beside the file, which is then renamed over it. The
// draft's name is fixed, so it doubles as the lock, and the next save reuses one that a killed run
// has left.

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

/// In hexadecimal, as sha256sum prints it.
std::string sha256_of(const fs::path& path);

}  // namespace shardprof
