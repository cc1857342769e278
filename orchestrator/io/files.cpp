#include "orchestrator/io/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <thread>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "orchestrator/io/environment.hpp"
#include "orchestrator/io/signals.hpp"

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

}  // namespace shardprof
