// From a name as llama.cpp's users write it to the GGUF files that it stands for: a file, a folder,
// a URL, or OWNER/REPO[:QUANT]. The rules for tags, parts and projectors are llama.cpp's.
#pragma once

#include "orchestrator/base/terminal.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof {

struct GgufPart {
  std::string name;  // It is a path within the repository or the folder.
  std::uint64_t bytes = 0;
  std::string version;  // It changes when the contents do.
  std::string url;
  std::vector<fs::path> places;  // This machine may have it at one of these.

  std::optional<fs::path> held() const;
};

/// One quantisation of a model.
struct NamedGguf {
  std::vector<GgufPart> parts;
  std::optional<GgufPart> projector;
  std::string tag;                       // Its name has this, such as UD-Q4_K_XL. It may be empty.
  std::vector<std::string> fetch_flags;  // With these, llama.cpp downloads it.
  CachedFolder kept;                     // This has what is known of the name's files.

  const std::string& name() const { return parts.front().name; }
  std::uint64_t bytes() const;
  /// Returns the first part, if this machine has them all.
  std::optional<fs::path> held() const;
  /// Returns the flags that give it to llama-server, with its projector.
  std::vector<std::string> server_flags() const;
};

/// Whether nothing but GGUF files could be meant. It asks no server.
bool surely_names_gguf(const std::string& name);

/// Returns them in the order of their names. They are none for a model of transformers, and for
/// anything else it throws. With `asks_again` it does not go by a recent listing.
std::vector<NamedGguf> find_ggufs(const std::string& name, bool asks_again, Console& console);

/// Returns the one that llama.cpp takes where it is given no tag.
const NamedGguf& usual_gguf(const std::vector<NamedGguf>& all);

/// Writes the parts' headers into the folder, with holes for their weights, and returns the first.
fs::path fetch_headers(const NamedGguf& file, const fs::path& folder);

}  // namespace shardprof
