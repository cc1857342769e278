#include "orchestrator/io/output_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>

#include "common/error.hpp"
#include "common/hasher.hpp"

namespace shardprof {
namespace {

/// Puts off Ctrl-Z, since a run suspended with the lock would hold up every other on the file.
class NotSuspended {
 public:
  NotSuspended() {
    sigset_t suspend;
    ::sigemptyset(&suspend);
    ::sigaddset(&suspend, SIGTSTP);
    ::sigprocmask(SIG_BLOCK, &suspend, &before_);
  }
  NotSuspended(const NotSuspended&) = delete;
  NotSuspended& operator=(const NotSuspended&) = delete;
  ~NotSuspended() { ::sigprocmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// Locked while it lives, and removed unless it is committed.
class Draft {
 public:
  explicit Draft(const fs::path& target) : target_(target) {
    constexpr std::size_t name_digits = 12;
    path_ = target.parent_path() /
            (".shardprof-" + hash_of(target.filename().string()).substr(0, name_digits) + ".tmp");
    struct stat held{};
    struct stat named{};
    // The run that we waited for has renamed or removed the draft that we opened.
    do {
      fd_ = UniqueFd(::open(path_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
      if (!fd_ || ::fstat(fd_.get(), &held) != 0) throw failure();
      lock_exclusively(fd_.get());
    } while (::lstat(path_.c_str(), &named) != 0 || named.st_ino != held.st_ino);
    if (::ftruncate(fd_.get(), 0) != 0) throw failure();
  }
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft() {
    if (!committed_) ::unlink(path_.c_str());
  }

  void write(std::string_view text) const {
    if (!write_all(fd_.get(), text)) throw failure();
  }

  void commit() {
    const mode_t mask = ::umask(0);
    ::umask(mask);
    struct stat old{};
    const mode_t mode = ::stat(target_.c_str(), &old) == 0 ? old.st_mode & 0777 : 0666 & ~mask;
    if (::fsync(fd_.get()) != 0) throw failure();
    ::fchmod(fd_.get(), mode);  // FAT refuses, and has no modes to keep
    if (::rename(path_.c_str(), target_.c_str()) != 0) throw failure();
    committed_ = true;
  }

 private:
  Error failure() const { return os_error("cannot write " + target_.string()); }

  NotSuspended not_suspended_;
  fs::path target_;
  fs::path path_;
  UniqueFd fd_;
  bool committed_ = false;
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
  Draft(path_).write("\n");  // a byte, so that a full disk shows too
}

void OutputFile::update(const std::function<std::string()>& make_contents) const {
  Draft draft(path_);
  draft.write(make_contents());
  draft.commit();
}

}  // namespace shardprof
