// What compiled code depends on, and whether this machine can run a package.
#pragma once

#include <c10/core/Device.h>
#include <filesystem>
#include <map>
#include <string>

namespace shardprof {

/// A device of this machine, under this LibTorch. Code for one is never run on another.
struct Target {
  explicit Target(const std::string& device_name);

  c10::Device device = c10::kCPU;
  std::string text;

  /// Of the cache. It has a folder for each package.
  std::filesystem::path folder() const;

  /// From the metadata of a package that was compiled by other means. Empty if it can run here.
  std::string obstacle_to(const std::map<std::string, std::string>& metadata) const;
};

}  // namespace shardprof
