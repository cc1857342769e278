// What both programs need of the operating system: descriptors, libraries, /proc and children.
#pragma once

#include <cstdint>
#include <dlfcn.h>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <unistd.h>
#include <utility>

#include "common/error.hpp"

namespace shardprof {

/// Owns a file descriptor.
class UniqueFd {
 public:
  UniqueFd() = default;
  explicit UniqueFd(int fd) : fd_(fd) {}
  UniqueFd(UniqueFd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  UniqueFd& operator=(UniqueFd&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~UniqueFd() { reset(); }

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }
  void reset() {
    if (fd_ >= 0) ::close(std::exchange(fd_, -1));
  }

 private:
  int fd_ = -1;
};

/// A C library that a machine may lack, such as a driver's. It is never unloaded.
class OptionalLibrary {
 public:
  explicit OptionalLibrary(const char* name) : name_(name), handle_(::dlopen(name, RTLD_LAZY)) {}

  bool is_installed() const { return handle_ != nullptr; }
  bool has(const char* function) const {
    return is_installed() && ::dlsym(handle_, function) != nullptr;
  }

  /// Throws if there is no such function.
  template <typename Result = int, typename... Arguments>
  Result call(const char* function, Arguments... arguments) const {
    if (!is_installed()) throw Error(name_ + " is not installed");
    void* address = ::dlsym(handle_, function);
    if (address == nullptr) throw Error(name_ + " lacks " + function);
    return reinterpret_cast<Result (*)(Arguments...)>(address)(arguments...);
  }

 private:
  std::string name_;
  void* handle_;
};

/// A kernel file of "key: value" lines, such as /proc/meminfo. A file that is absent has no keys.
class ProcFile {
 public:
  explicit ProcFile(const std::string& path, char separator = ':');

  /// The first value of that key.
  std::optional<std::string> text(const std::string& key) const;
  /// A value that is a number of bytes, or of kibibytes if it ends in "kB". Throws if it is absent.
  std::uint64_t bytes(const std::string& key) const;

  /// The same, summed over all the lines of a file that have the key.
  static std::uint64_t total_bytes(const std::string& path, const std::string& key);

 private:
  std::string path_;
  std::map<std::string, std::string> values_;
};

/// Empty if it is not set.
std::string variable(const char* name);

/// Where shardprof keeps what it can make again.
std::filesystem::path cache_folder();

// Waiting for a child process, and tying its life to its parent's.

struct ChildState {
  enum class Kind { stopped, exited, killed };
  Kind kind = Kind::exited;
  int code = 0;  // the exit status or the signal
};

enum class Until { stopped_or_ended, ended };

/// Blocks until the child is in that state. Only `Until::ended` reaps it, so until then its id
/// cannot pass to another process and is safe to signal.
ChildState wait_for_child(int pid, Until until);

/// "exited with status 3", "crashed with SIGSEGV (Segmentation fault)", ...
std::string to_string(const ChildState& state);

/// For a new child: be killed when `parent` dies, even while stopped, and leave the terminal's
/// process group, so that Ctrl-C, Ctrl-Z and `fg` reach the orchestrator alone.
void detach_and_die_with(int parent) noexcept;

/// If memory runs out, the kernel should kill this process and not the one that holds the results.
void volunteer_for_oom_kill();

}  // namespace shardprof
