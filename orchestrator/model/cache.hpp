// Layer folders that `profile` has made, under $XDG_CACHE_HOME/shardprof.
//
// An entry is a folder named after a request: a model and its options. Its `layers` folder appears
// by one rename, so it is whole or absent, and it is built under a lock, so two runs build it once.
// `origin.yml` in it records what else decided the result. When any of that changes, the entry is
// built again in place, so that old versions of a model do not pile up.
// A run that uses or builds an entry holds a shared lock on its folder, which keeps it from being
// removed. python/shardprof/_live.py adds entries too, for modules that exist only in a Python
// process.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "orchestrator/base/files.hpp"
#include "orchestrator/model/layer_folder.hpp"

namespace shardprof {

struct CacheRequest {
  std::string model;
  std::vector<std::string> options;
  /// A hash of all else that is known to decide the result. Without one, nothing is reused.
  std::optional<std::string> state;
  /// The exporter's Python. Where there is none, an entry is used without asking what made it.
  std::string python;
};

/// Makes `layers`, and may keep other files in `scratch` meanwhile. Returns the files that decided
/// the result and that `state` does not cover.
using BuildLayers =
    std::function<std::vector<fs::path>(const fs::path& layers, const fs::path& scratch)>;

/// The entry's layer folder, built first if it is absent or out of date. `wait` is for another run
/// that is building it.
LayerFolder cached_layers(const CacheRequest& request, const BuildLayers& build,
                          const LockWait& wait);

/// A file of the model that has been written to since these cached layers were made from it. Empty
/// if there is none, and for a folder that is not the cache's.
std::optional<fs::path> changed_source_of(const fs::path& layers);

/// Whether only a new export can tell that these cached layers are still the model's. That is so if
/// a source has changed, and always for the user's own code, which may read any file.
bool may_be_stale(const fs::path& layers);

/// A layer folder in the cache cannot be cleared while the result lives.
std::shared_ptr<UniqueFd> hold_folder(const fs::path& layers);
/// As `open_layer_folder`, and it holds the folder.
LayerFolder open_and_hold(const fs::path& layers);

/// The folder for the layers of a model that another host sends. Any of them may still be lacking.
fs::path received_layers(const std::string& model, const std::string& hash);

/// Makes the entry with that folder, for the packages of one target. It cannot be cleared until
/// this process ends.
void open_compiled_entry(const fs::path& layers, const std::string& target);

/// An entry's folder for other files than layers. It cannot be cleared while this lives.
struct CachedFolder {
  fs::path path;
  std::shared_ptr<UniqueFd> lock;
};

/// Makes it if need be. `contents` tells the user what it has.
CachedFolder cached_folder(const std::string& model, const std::string& contents);

struct CacheEntry {
  fs::path folder;
  std::string model;  // empty if the entry is unfinished
  std::string options;
  std::size_t layers = 0;
  std::uint64_t bytes = 0;
};

/// Those with that text in their model's name. Throws if there is a text, but no such entry.
std::vector<CacheEntry> cache_entries(const std::string& matching);
/// False if a run is using it.
bool remove_cache_entry(const CacheEntry& entry);

}  // namespace shardprof
