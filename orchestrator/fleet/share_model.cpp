#include "orchestrator/fleet/share_model.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include "common/hasher.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof::fleet {
namespace {

rpc::ModelFiles offer_of(const ProfileSetup& setup) {
  const fs::path& folder = setup.model.path;
  rpc::ModelFiles offer{.model_name = setup.description.model_name,
                        .model_hash = setup.description.settings.model_hash.text(),
                        .folder = folder};
  const fs::path within =
      fs::weakly_canonical(folder).lexically_relative(fs::weakly_canonical(cache_folder()));
  offer.is_in_cache = !within.empty() && *within.begin() != "..";
  if (offer.is_in_cache) offer.folder = within;
  for (const std::string& name : model_file_names(folder)) {
    offer.files.push_back({name, sha256_of(folder / name)});
  }
  return offer;
}

void send_file(const fs::path& path, const std::vector<int>& ranks, Leader& leader) {
  // Each rank gets a copy of a piece at the same time.
  constexpr std::size_t bytes_at_once = 8 << 20;
  rpc::FileChunk chunk{path.filename()};
  read_in_pieces(path, [&](std::string_view bytes) {
    chunk.bytes.insert(chunk.bytes.end(), bytes.begin(), bytes.end());
    if (chunk.bytes.size() * ranks.size() < bytes_at_once) return;
    leader.ask_each(ranks, chunk);
    chunk.bytes.clear();
  });
  chunk.is_last = true;
  leader.ask_each(ranks, chunk);
}

void serve(const rpc::ModelFiles& offer, const fs::path& folder, const std::vector<int>& ranks,
           Leader& leader, Console& console) {
  std::map<std::string, std::vector<int>> takers;
  for (const auto& [rank, missing] : leader.ask_each(ranks, offer)) {
    double bytes = 0;
    for (const std::string& name : missing.names) {
      takers[name].push_back(rank);
      bytes += static_cast<double>(fs::file_size(folder / name));
    }
    if (missing.names.empty()) continue;
    console.note(fmt::format("sending {} ({}) to {}", counted(std::ssize(missing.names), "file"),
                             format_bytes(bytes), leader.hosts()[rank].name));
  }
  for (const auto& [name, those] : takers) send_file(folder / name, those, leader);
}

/// Those that make up the model in that folder but are not offered.
std::vector<std::string> unoffered_files(const fs::path& folder,
                                         const std::vector<rpc::FileEntry>& offered) {
  std::vector<std::string> names = model_file_names(folder);
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::count(offered, name, &rpc::FileEntry::name) > 0;
  });
  return names;
}

}  // namespace

void share_model(const ProfileSetup& setup, const std::vector<int>& ranks, Leader& leader,
                 Console& console) {
  // The ranks of one host come one after another, as they may share a cache.
  std::vector<std::vector<int>> waves;
  std::map<std::string, std::size_t> served;
  for (const int rank : ranks) {
    const std::size_t wave = served[leader.hosts()[rank].self.hostname]++;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(rank);
  }
  const rpc::ModelFiles offer = offer_of(setup);
  for (const std::vector<int>& wave : waves) serve(offer, setup.model.path, wave, leader, console);

  const Bundle& inputs = *setup.inputs.at(1);
  const Mapping mapping = inputs.segment.map_read_only();
  const auto* first = reinterpret_cast<const std::uint8_t*>(mapping.bytes().data());
  const rpc::ModelInputs request{setup.description.batch_size, inputs.layout,
                                 Bytes(first, first + mapping.bytes().size()),
                                 setup.description.generation};
  for (const int rank : ranks) leader.ask_each({rank}, request);
}

rpc::MissingFiles LayerInbox::consider(const rpc::ModelFiles& offer, const std::string& host) {
  files_ = offer.files;
  folder_ = offer.is_in_cache ? cache_folder() / offer.folder : fs::path(offer.folder);
  const bool can_list = ::access(folder_.c_str(), R_OK) == 0 && fs::is_directory(folder_);
  if (can_list && unoffered_files(folder_, files_).empty() && missing_in(folder_).names.empty()) {
    return {};
  }
  folder_ = received_layers(offer.model_name, offer.model_hash);
  unfinished_ = folder_ / (".receiving-" + hash_of(host));
  for (const std::string& name : unoffered_files(folder_, files_)) fs::remove(folder_ / name);
  return missing_in(folder_);
}

rpc::MissingFiles LayerInbox::missing_in(const fs::path& folder) const {
  rpc::MissingFiles missing;
  for (const auto& [name, sha256] : files_) {
    const fs::path path = folder / name;
    if (::access(path.c_str(), R_OK) != 0 || sha256_of(path) != sha256)
      missing.names.push_back(name);
  }
  return missing;
}

void LayerInbox::take(const rpc::FileChunk& chunk) {
  const auto entry = std::ranges::find(files_, chunk.name, &rpc::FileEntry::name);
  if (entry == files_.end()) throw Error("it was sent " + chunk.name + ", which was not offered");
  const fs::path path = folder_ / fs::path(chunk.name).filename();
  try {
    if (!writing_) {
      writing_ =
          UniqueFd(::open(unfinished_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    }
    const std::string_view text(reinterpret_cast<const char*>(chunk.bytes.data()),
                                chunk.bytes.size());
    if (!writing_ || !write_all(writing_.get(), text))
      throw os_error("cannot write " + path.string());
    if (!chunk.is_last) return;
    writing_.reset();
    if (sha256_of(unfinished_) != entry->sha256) {
      throw Error(chunk.name +
                  " arrived with another hash than it had; if it was being changed, "
                  "run the command again");
    }
    fs::rename(unfinished_, path);
  } catch (...) {
    ::unlink(unfinished_.c_str());
    throw;
  }
}

void LayerInbox::open(const rpc::ModelInputs& inputs) {
  const auto bytes = std::as_bytes(std::span(inputs.bytes));
  setup_.model = open_and_hold(folder_);
  setup_.inputs[1] =
      std::make_shared<Bundle>(Bundle{inputs.layout, Segment::publish(bytes.size(), {{0, bytes}})});
  setup_.description.batch_size = inputs.batch_size;
  setup_.description.generation = inputs.generation;
}

}  // namespace shardprof::fleet
