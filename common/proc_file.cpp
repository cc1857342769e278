#include "common/proc_file.hpp"

#include <charconv>
#include <fstream>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof {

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
  const std::string value = text(key).value_or("");
  std::uint64_t number = 0;
  if (std::from_chars(value.data(), value.data() + value.size(), number).ec != std::errc()) {
    throw Error("cannot read " + key + " from " + path_ + "; Linux 4.14 or newer is needed");
  }
  return value.ends_with("kB") ? number * 1024 : number;
}

}  // namespace shardprof
