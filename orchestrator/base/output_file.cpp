#include "orchestrator/base/output_file.hpp"

#include <csignal>
#include <fcntl.h>
#include <fmt/format.h>
#include <fstream>
#include <sys/stat.h>

#include "common/error.hpp"
#include "common/hasher.hpp"
#include "common/text.hpp"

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
    do {
      fd_ = UniqueFd(::open(path_.c_str(), O_WRONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600));
      if (!fd_) throw failure();
      wait_for_lock(fd_.get(), Lock::exclusive);
    } while (!is_still_at(fd_.get(), path_));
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

bool are_one_file(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  const auto resolved = [&](const fs::path& path) {
    return fs::weakly_canonical(follow_links(fs::absolute(path)), absent);
  };
  const fs::path place = resolved(a);
  return !place.empty() && (place == resolved(b) || fs::equivalent(place, b, absent));
}

void refuse_other_kind(const fs::path& path, const fs::path& typed, const FileKind& kind) {
  constexpr std::size_t start_bytes = 1 << 14;
  if (kind.matches == nullptr || !fs::exists(path)) return;
  std::string start(start_bytes, '\0');
  start.resize(std::ifstream(path, std::ios::binary).read(start.data(), start_bytes).gcount());
  const bool holds_nothing = trim(start).empty() && start.size() == fs::file_size(path);
  if (holds_nothing || kind.matches(path, start)) return;
  throw Error(fmt::format(
      "{} exists and is not {}, so it is left as it is; name another file, or delete it",
      typed.string(), kind.name));
}

}  // namespace

void refuse_to_overwrite(const std::string& flag, const fs::path& output,
                         const std::vector<fs::path>& inputs) {
  if (output.empty()) return;
  for (const fs::path& input : inputs) {
    if (input.empty()) continue;
    std::error_code no_folder;
    if (fs::is_directory(input, no_folder) || !are_one_file(output, input)) continue;
    throw UsageError(
        fmt::format("{} would overwrite {}, which this command reads; name another file", flag,
                    input.string()));
  }
}

OutputFile::OutputFile(const fs::path& path, const FileKind& kind) {
  if (path.empty()) throw UsageError("the output file's name is empty");
  std::error_code ignored;
  if (!path.has_filename() || (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))) {
    throw Error("cannot write " + path.string() + ": it is not a regular file; name one");
  }
  path_ = follow_links(fs::absolute(path));
  create_folder(path_.parent_path());
  if (::access(path_.c_str(), W_OK) != 0 && errno != ENOENT) {
    throw os_error("cannot write " + path.string());
  }
  refuse_other_kind(path_, path, kind);
  Draft(path_).write("\n");  // a byte, so that a full disk shows too
}

void OutputFile::update(const std::function<std::string()>& make_contents) const {
  Draft draft(path_);
  draft.write(make_contents());
  draft.commit();
}

}  // namespace shardprof
