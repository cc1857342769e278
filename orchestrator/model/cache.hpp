// Layer folders that `profile` has made, under $XDG_CACHE_HOME/shardprof.
//
// An entry is a folder named after its model and a hash of all that went into it. Its `layers`
// folder appears by one rename, so an entry is whole or absent. It is built under a lock, so two
// runs that want it build it once.
#pragma once

#include <functional>
#include <string>

#include "orchestrator/io/files.hpp"

namespace shardprof {

fs::path cache_folder();

/// The entry's layer folder. If it is absent, `build` makes it first, and may keep other files in
/// `scratch` meanwhile.
fs::path cached_layers(
    const std::string& label, const std::string& key,
    const std::function<void(const fs::path& layers, const fs::path& scratch)>& build);

}  // namespace shardprof
