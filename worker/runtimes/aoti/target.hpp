// What compiled code depends on, and whether this machine can run a package.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "worker/device/device.hpp"

namespace shardprof {

/// A device of this machine, under this LibTorch. Code for one is never run on another.
struct Target {
  explicit Target(const Device& device);

  c10::Device device;
  std::string text;

  /// Of the cache. It has a folder for each package.
  std::filesystem::path folder() const;

  /// From the metadata of a package that was compiled by other means. Empty if it can run here.
  std::string obstacle_to(const std::map<std::string, std::string>& metadata) const;
};

}  // namespace shardprof
