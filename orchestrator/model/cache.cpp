#include "orchestrator/model/cache.hpp"

#include <algorithm>
#include <cctype>
#include <cstdlib>

#include "common/error.hpp"
#include "orchestrator/io/staging_folder.hpp"
#include "orchestrator/process/signals.hpp"

namespace shardprof {
namespace {

std::string entry_name(const std::string& label, const std::string& key) {
  constexpr std::size_t longest_label = 80;
  std::string name = label.substr(0, longest_label);
  std::ranges::replace_if(name, [](unsigned char c) { return std::isalnum(c) == 0; }, '-');
  return name + "-" + key.substr(0, 16);
}

}  // namespace

fs::path cache_folder() {
  // The XDG specification has a relative path ignored.
  const char* chosen = std::getenv("XDG_CACHE_HOME");
  if (chosen != nullptr && *chosen == '/') return fs::path(chosen) / "shardprof";
  const char* home = std::getenv("HOME");
  if (home == nullptr || *home == '\0') throw Error("set XDG_CACHE_HOME or HOME, for the cache");
  return fs::path(home) / ".cache" / "shardprof";
}

fs::path cached_layers(
    const std::string& label, const std::string& key,
    const std::function<void(const fs::path& layers, const fs::path& scratch)>& build) {
  const fs::path entry = cache_folder() / entry_name(label, key);
  fs::path layers = entry / "layers";
  if (fs::exists(layers)) return layers;

  create_folder(entry);
  std::error_code not_ours;
  fs::permissions(cache_folder(), fs::perms::owner_all, not_ours);
  const FolderLock lock(entry, throw_if_interrupted);
  if (fs::exists(layers)) return layers;
  try {
    const StagingFolder staging(entry / "partial");
    build(staging.path() / "layers", staging.path());
    fs::rename(staging.path() / "layers", layers);
  } catch (...) {
    fs::remove(entry, not_ours);
    throw;
  }
  return layers;
}

}  // namespace shardprof
