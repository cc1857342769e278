#include "orchestrator/io/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <thread>

#include "common/error.hpp"
#include "common/hasher.hpp"
#include "orchestrator/io/limits.hpp"

namespace shardprof {
namespace {

/// A private file beside `target`, removed unless it is renamed over the target.
class TemporaryFile {
 public:
  TemporaryFile(const fs::path& target, const FolderLock& lock) : target_(target) {
    // Under the lock the name is fixed, so each save clears what a killed run may have left.
    Hasher name;
    name.add(target.filename().string());
    if (!lock.held()) name.add(std::to_string(::getpid()));
    path_ = target.parent_path() / (".shardprof-" + name.hex().substr(0, 12) + ".tmp");
    ::unlink(path_.c_str());
    fd_ = UniqueFd(::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (!fd_) throw failure();
  }
  TemporaryFile(const TemporaryFile&) = delete;
  TemporaryFile& operator=(const TemporaryFile&) = delete;
  ~TemporaryFile() { ::unlink(path_.c_str()); }

  void write(std::string_view rest) const {
    while (!rest.empty()) {
      const ssize_t written = ::write(fd_.get(), rest.data(), rest.size());
      if (written < 0 && errno != EINTR) throw failure();
      if (written > 0) rest.remove_prefix(static_cast<std::size_t>(written));
    }
  }

  void commit() const {
    const mode_t mask = ::umask(0);
    ::umask(mask);
    struct stat old{};
    const mode_t mode = ::stat(target_.c_str(), &old) == 0 ? old.st_mode & 0777 : 0666 & ~mask;
    ::fchmod(fd_.get(), mode);  // FAT refuses, and has no modes to keep
    if (::fsync(fd_.get()) != 0 || ::rename(path_.c_str(), target_.c_str()) != 0) throw failure();
  }

 private:
  Error failure() const { return os_error("cannot write " + target_.string()); }

  fs::path target_;
  fs::path path_;
  UniqueFd fd_;
};

/// Where a write to `path` lands, also through a link to a file that does not exist yet.
fs::path follow_links(fs::path path) {
  constexpr int most_links = 40;
  std::error_code ignored;
  for (int i = 0; i < most_links && fs::is_symlink(path, ignored); ++i) {
    path = path.parent_path() / fs::read_symlink(path);
  }
  return path;
}

}  // namespace

std::string read_file(const fs::path& path) {
  const UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd) throw os_error("cannot read " + path.string());
  std::error_code not_regular;
  const std::uint64_t declared = fs::file_size(path, not_regular);
  std::string contents;
  std::array<char, 1 << 16> buffer{};
  while ((not_regular ? contents.size() : declared) <= limits::file_bytes) {
    const ssize_t count = ::read(fd.get(), buffer.data(), buffer.size());
    if (count == 0) return contents;
    if (count < 0 && errno != EINTR) throw os_error("cannot read " + path.string());
    if (count > 0) contents.append(buffer.data(), static_cast<std::size_t>(count));
  }
  throw Error(fmt::format("{} is larger than the limit of {} MB; is it the right file?",
                          path.string(), limits::file_bytes / 1'000'000));
}

std::string file_stamp(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return "";
  return fmt::format("{} bytes at {}.{:09}", status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error("cannot create the folder " + folder.string() + ": " + error.message());
}

FolderLock::FolderLock(const fs::path& folder, const std::function<void()>& while_waiting)
    : folder_(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) {
  while (::flock(folder_.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK) return;
    if (while_waiting) while_waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  held_ = true;
}

OutputFile::OutputFile(const fs::path& path) {
  if (path.empty()) throw UsageError("the output file's name is empty");
  std::error_code ignored;
  if (!path.has_filename() || (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))) {
    throw Error("cannot write " + path.string() + ": it is not a regular file; name one with -o");
  }
  path_ = follow_links(fs::absolute(path));
  create_folder(path_.parent_path());
  if (::access(path_.c_str(), W_OK) != 0 && errno != ENOENT) {
    throw os_error("cannot write " + path.string());
  }
  const FolderLock held = lock();
  TemporaryFile(path_, held).write("\n");  // a byte, so that a full disk shows too
}

void OutputFile::replace(const std::string& contents, const FolderLock& lock) const {
  const TemporaryFile file(path_, lock);
  file.write(contents);
  file.commit();
}

}  // namespace shardprof
