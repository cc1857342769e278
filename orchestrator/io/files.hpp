#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "common/unique_fd.hpp"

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

/// Waits until no other run has the file locked, and keeps it so until it is closed. It does
/// nothing on a file system without such locks. Throws `Interrupted` from a wait of over half a
/// second, so an interrupted run can still save.
void lock_exclusively(int fd);

/// The descriptor holds the lock.
[[nodiscard]] UniqueFd lock_folder(const fs::path& folder);

}  // namespace shardprof
