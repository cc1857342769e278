#include "orchestrator/base/files.hpp"

#include <array>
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
#include "common/limits.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"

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

void check_disk(const fs::path& folder, std::uint64_t bytes, const std::string& what,
                const std::string& fix) {
  const std::uint64_t free_bytes = fs::space(folder).available;
  if (bytes <= free_bytes) return;
  throw Error(fmt::format("{} would take {} of disk in {}, but {} is free; {}", what,
                          format_bytes(static_cast<double>(bytes)), folder.string(),
                          format_bytes(static_cast<double>(free_bytes)), fix));
}

void create_folder(const fs::path& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) throw Error("cannot create the folder " + folder.string() + ": " + error.message());
}

void wait_for_lock(int fd, Lock kind, const LockWait& wait) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds brief{500};
  const Clock::time_point start = Clock::now();
  bool has_told = false;
  while (!try_lock(fd, kind)) {
    const std::chrono::duration<double> waited = Clock::now() - start;
    if (wait.timeout_s && waited.count() > *wait.timeout_s) {
      throw Error(
          fmt::format("timed out after {:g} s of waiting for another run that is using {}; "
                      "end that run, or raise --timeout",
                      *wait.timeout_s, wait.what));
    }
    if (waited > brief) {
      throw_if_interrupted();
      if (wait.tell && !std::exchange(has_told, true)) {
        wait.tell("waiting for another run that is using " + wait.what);
      }
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

bool try_lock(int fd, Lock kind) {
  return ::flock(fd, (kind == Lock::shared ? LOCK_SH : LOCK_EX) | LOCK_NB) == 0 ||
         errno != EWOULDBLOCK;
}

UniqueFd open_folder(const fs::path& folder) {
  return UniqueFd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

bool is_still_at(int fd, const fs::path& path) {
  struct stat held{};
  struct stat named{};
  return ::fstat(fd, &held) == 0 && ::stat(path.c_str(), &named) == 0 &&
         named.st_ino == held.st_ino;
}

StagingFolder StagingFolder::temporary() {
  const std::string parent = variable("TMPDIR").empty() ? "/tmp" : variable("TMPDIR");
  std::string path = fs::absolute(parent) / "shardprof-XXXXXX";
  if (::mkdtemp(path.data()) == nullptr) {
    throw os_error("TMPDIR must be a folder that you can write to; cannot write to " + parent);
  }
  return {path, Existing{}};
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
