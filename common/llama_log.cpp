#include "common/llama_log.hpp"

#include <regex>

#include "common/text.hpp"

namespace shardprof {

std::vector<LoggedLayer> logged_layers(const std::string& log) {
  static const std::regex pattern(R"(layer +\d+ assigned to device ([^,]+), is_swa = (\d))");
  std::vector<LoggedLayer> layers;
  for (const std::string& line : split(log, '\n')) {
    std::smatch found;
    if (line.find(" assigned to ") != std::string::npos && std::regex_search(line, found, pattern))
      layers.push_back({found[1], found[2] == "1"});
  }
  return layers;
}

std::map<std::string, std::uint64_t> logged_compute_buffers(const std::string& log) {
  static const std::regex pattern(R"((\S+) compute buffer size = +(\d+)\.(\d\d) MiB)");
  std::map<std::string, std::uint64_t> buffers;
  for (const std::string& line : split(log, '\n')) {
    std::smatch found;
    if (line.find(" compute buffer size") == std::string::npos ||
        !std::regex_search(line, found, pattern))
      continue;
    buffers[found[1]] = std::stoull(found[2].str() + found[3].str()) * (1 << 20) / 100;
  }
  return buffers;
}

}  // namespace shardprof
