// Reading and locking files, and folders to work in.
#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

#include "common/os.hpp"

namespace shardprof {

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

/// Throws unless the folder's disk has room for `what`. `fix` ends the message.
void check_disk(const fs::path& folder, std::uint64_t bytes, const std::string& what,
                const std::string& fix = "make room there");

// Locks between runs. One lasts until its descriptor is closed. On a file system without such
// locks, every one is granted.

enum class Lock { shared, exclusive };

struct LockWait {
  std::string what;  // that is locked, for messages
  std::function<void(const std::string&)> tell;
  std::optional<double> timeout_s;
};

bool try_lock(int fd, Lock kind);
/// Throws `Interrupted` only from a wait of over half a second, so an interrupted run can save.
void wait_for_lock(int fd, Lock kind, const LockWait& wait = {});
UniqueFd open_folder(const fs::path& folder);
/// False if the run that held the lock before has moved or removed what was opened.
bool is_still_at(int fd, const fs::path& path);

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
  /// A new one in $TMPDIR.
  static StagingFolder temporary();
  StagingFolder(const StagingFolder&) = delete;
  StagingFolder& operator=(const StagingFolder&) = delete;
  ~StagingFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const fs::path& path() const { return path_; }

 private:
  struct Existing {};
  StagingFolder(fs::path path, Existing /*tag*/) : path_(std::move(path)) {}

  fs::path path_;
};

/// In hexadecimal, as sha256sum prints it.
std::string sha256_of(const fs::path& path);

}  // namespace shardprof
