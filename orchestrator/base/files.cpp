#include "orchestrator/base/files.hpp"

#include <array>
#include <csignal>
#include <fcntl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <memory>
#include <openssl/evp.h>
#include <openssl/sha.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <thread>

#include "common/error.hpp"
#include "common/hasher.hpp"
#include "common/limits.hpp"
#include "orchestrator/base/signals.hpp"

namespace shardprof {

void read_in_pieces(const fs::path& path, const std::function<void(std::string_view)>& take) {
  const UniqueFd fd(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!fd) throw os_error("cannot read " + path.string());
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = ::read(fd.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) throw os_error("cannot read " + path.string());
    if (count > 0) take({buffer.data(), static_cast<std::size_t>(count)});
  }
}

std::string read_file(const fs::path& path) {
  std::error_code not_regular;
  const std::uint64_t declared = fs::file_size(path, not_regular);
  std::string contents;
  read_in_pieces(path, [&](std::string_view piece) {
    contents += piece;
    if ((not_regular ? contents.size() : declared) > limits::file_bytes) {
      throw Error(fmt::format("{} is larger than the limit of {} MB; is it the right file?",
                              path.string(), limits::file_bytes / 1'000'000));
    }
  });
  return contents;
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = ::write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

std::string file_stamp(const fs::path& path) {
  struct stat status{};
  if (::stat(path.c_str(), &status) != 0) return "";
  return fmt::format("{} bytes at {}.{:09}", status.st_size, status.st_mtim.tv_sec,
                     status.st_mtim.tv_nsec);
}

std::string expand_home(const std::string& text) {
  const std::string home = variable("HOME");
  return text.starts_with("~/") && !home.empty() ? home + text.substr(1) : text;
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error("cannot create the folder " + folder.string() + ": " + error.message());
}

void lock_exclusively(int fd) {
  constexpr int patient_tries = 100;
  for (int tries = 0; ::flock(fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;) {
    tries = std::min(tries + 1, patient_tries);
    if (tries == patient_tries) throw_if_interrupted();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

UniqueFd lock_folder(const fs::path& folder) {
  UniqueFd fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  lock_exclusively(fd.get());
  return fd;
}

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

std::string sha256_of(const fs::path& path) {
  const auto check = [](int status) {
    if (status != 1) throw Error("OpenSSL cannot compute SHA-256");
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context(EVP_MD_CTX_new(),
                                                                        EVP_MD_CTX_free);
  check(EVP_DigestInit_ex(context.get(), EVP_sha256(), nullptr));
  read_in_pieces(path, [&](std::string_view piece) {
    throw_if_interrupted();
    check(EVP_DigestUpdate(context.get(), piece.data(), piece.size()));
  });
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  check(EVP_DigestFinal_ex(context.get(), digest.data(), nullptr));
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

}  // namespace shardprof
