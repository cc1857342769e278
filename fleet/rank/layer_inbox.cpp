#include "fleet/rank/layer_inbox.hpp"

#include <fcntl.h>

#include "common/hasher.hpp"
#include "orchestrator/io/sha256.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof::fleet {
namespace {

/// Those that make up the model in that folder but are not offered.
std::vector<std::string> strangers_in(const fs::path& folder,
                                      const std::vector<letter::FileEntry>& offered) {
  std::vector<std::string> names = model_file_names(folder);
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::count(offered, name, &letter::FileEntry::name) > 0;
  });
  return names;
}

}  // namespace

letter::Lacking LayerInbox::consider(const letter::Offer& offer, const std::string& host) {
  files_ = offer.files;
  folder_ = offer.is_in_cache ? cache_folder() / offer.folder : fs::path(offer.folder);
  const bool can_list = ::access(folder_.c_str(), R_OK) == 0 && fs::is_directory(folder_);
  if (can_list && strangers_in(folder_, files_).empty() && lacking_in(folder_).names.empty()) {
    return {};
  }
  folder_ = received_layers(offer.model_name, offer.model_hash);
  unfinished_ = folder_ / (".receiving-" + hash_of(host));
  for (const std::string& name : strangers_in(folder_, files_)) fs::remove(folder_ / name);
  return lacking_in(folder_);
}

letter::Lacking LayerInbox::lacking_in(const fs::path& folder) const {
  letter::Lacking lacking;
  for (const auto& [name, sha256] : files_) {
    const fs::path path = folder / name;
    if (::access(path.c_str(), R_OK) != 0 || sha256_of(path) != sha256)
      lacking.names.push_back(name);
  }
  return lacking;
}

void LayerInbox::take(const letter::Piece& piece) {
  const auto entry = std::ranges::find(files_, piece.name, &letter::FileEntry::name);
  if (entry == files_.end()) throw Error("it was sent " + piece.name + ", which was not offered");
  const fs::path path = folder_ / fs::path(piece.name).filename();
  try {
    if (!writing_) {
      writing_ =
          UniqueFd(::open(unfinished_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    }
    const std::string_view text(reinterpret_cast<const char*>(piece.bytes.data()),
                                piece.bytes.size());
    if (!writing_ || !write_all(writing_.get(), text))
      throw os_error("cannot write " + path.string());
    if (!piece.is_last) return;
    writing_.reset();
    if (sha256_of(unfinished_) != entry->sha256) {
      throw Error(piece.name +
                  " arrived with another hash than it had; if it was being changed, "
                  "run the command again");
    }
    fs::rename(unfinished_, path);
  } catch (...) {
    ::unlink(unfinished_.c_str());
    throw;
  }
}

void LayerInbox::open(const letter::ModelInputs& inputs) {
  const auto bytes = std::as_bytes(std::span(inputs.bytes));
  setup_.model = open_layer_folder(folder_);
  setup_.inputs[1] =
      std::make_shared<Bundle>(Bundle{inputs.layout, Segment::publish(bytes.size(), {{0, bytes}})});
  setup_.description.batch_size = inputs.batch_size;
}

}  // namespace shardprof::fleet
