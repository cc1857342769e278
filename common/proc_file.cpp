#include "common/proc_file.hpp"

#include <charconv>
#include <fstream>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

Error unreadable(const std::string& key, const std::string& path) {
  return Error{"cannot read " + key + " from " + path + "; Linux 4.14 or newer is needed"};
}

std::uint64_t parse_bytes(const std::string& value, const std::string& key,
                          const std::string& path) {
  std::uint64_t number = 0;
  if (std::from_chars(value.data(), value.data() + value.size(), number).ec != std::errc()) {
    throw unreadable(key, path);
  }
  return value.ends_with("kB") ? number * 1024 : number;
}

}  // namespace

ProcFile::ProcFile(const std::string& path, char separator) : path_(path) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t split_at = line.find(separator);
    if (split_at == std::string::npos) continue;
    values_.emplace(trim(line.substr(0, split_at)), trim(line.substr(split_at + 1)));
  }
}

std::optional<std::string> ProcFile::text(const std::string& key) const {
  const auto found = values_.find(key);
  if (found == values_.end()) return std::nullopt;
  return found->second;
}

std::uint64_t ProcFile::bytes(const std::string& key) const {
  return parse_bytes(text(key).value_or(""), key, path_);
}

std::uint64_t ProcFile::total_bytes(const std::string& path, const std::string& key) {
  const std::string start = key + ":";
  std::optional<std::uint64_t> total;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(start)) continue;
    total = total.value_or(0) + parse_bytes(trim(line.substr(start.size())), key, path);
  }
  if (!total) throw unreadable(key, path);
  return *total;
}

}  // namespace shardprof
