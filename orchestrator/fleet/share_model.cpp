#include "orchestrator/fleet/share_model.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include "common/hasher.hpp"
#include "common/text.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/checkpoint.hpp"

namespace shardprof::fleet {
namespace {

/// Beside a file that came with its weights in it: its hash, and what it was made from.
fs::path receipt_of(const fs::path& file) {
  return file.parent_path() / ("." + file.filename().string() + ".sha256");
}

/// `sha256` is that of the file as it has arrived.
std::string receipt_for(const rpc::FileEntry& entry, const std::string& sha256) {
  return sha256 + entry.sha256 +
         join(entry.checkpoint, "", [](const auto& one) { return one.second; });
}

bool is_there(const rpc::FileEntry& entry, const fs::path& folder) {
  const fs::path path = folder / entry.name;
  if (::access(path.c_str(), R_OK) != 0) return false;
  const std::string sha256 = sha256_of(path);
  if (sha256 != entry.sha256)
    return fs::exists(receipt_of(path)) &&
           read_file(receipt_of(path)) == receipt_for(entry, sha256);
  return std::ranges::all_of(entry.checkpoint, [&](const auto& file) {
    const fs::path weights = folder / checkpoint_link_name / file.first;
    return ::access(weights.c_str(), R_OK) == 0 && digest_of_weights(weights) == file.second;
  });
}

}  // namespace

const rpc::FileEntry& LayerSender::entry_of(const std::string& name) {
  if (entries_.contains(name)) return entries_.at(name);
  const LayerFolder& model = setup_.model;
  rpc::FileEntry entry{name, sha256_of(model.path / name), fs::file_size(model.path / name)};
  const auto layer = std::ranges::find(model.manifest.layers, name, &LayerInfo::file);
  if (layer != model.manifest.layers.end() && !layer->checkpoint_files.empty()) {
    entry.bytes += layer->referenced_bytes;
    entry.checkpoint = checkpoint_digests(model, *layer);
  }
  return entries_[name] = std::move(entry);
}

rpc::ModelFiles LayerSender::offer_to(int rank) {
  const fs::path& folder = setup_.model.path;
  const Results& description = setup_.description;
  rpc::ModelFiles offer{.model_name = description.model_name,
                        .model_hash = description.settings.model_hash.text(),
                        .folder = folder,
                        .manifest = setup_.model.manifest,
                        .batch_size = description.batch_size,
                        .generation = description.generation,
                        .training = description.training,
                        .is_trusted = setup_.model.is_trusted};
  const fs::path within =
      fs::weakly_canonical(folder).lexically_relative(fs::weakly_canonical(cache_folder()));
  offer.is_in_cache = !within.empty() && *within.begin() != "..";
  if (offer.is_in_cache) offer.folder = within;
  if (const auto& gguf = setup_.model.manifest.gguf) {
    for (const std::string& name : gguf->files) offer.files.push_back(entry_of(name));
    return offer;
  }
  for (const int layer : layers_[rank])
    offer.files.push_back(entry_of(setup_.model.layer(layer).file));
  // With it, the rank's folder cannot be taken for the whole model.
  if (fs::exists(folder / manifest_name)) offer.files.push_back(entry_of(manifest_name));
  return offer;
}

void LayerSender::send_file(const rpc::FileEntry& entry, const std::vector<int>& ranks) {
  // Each rank gets a copy of a piece at the same time.
  constexpr std::size_t bytes_at_once = 8 << 20;
  const StagingFolder scratch = StagingFolder::temporary();
  fs::path path = setup_.model.path / entry.name;
  std::string sha256 = entry.sha256;
  if (!entry.checkpoint.empty()) {
    check_disk(scratch.path(), entry.bytes, entry.name, "set TMPDIR to a larger disk");
    spawner_.start()->ask(msg::EmbedWeights{path, scratch.path() / entry.name});
    path = scratch.path() / entry.name;
    sha256 = sha256_of(path);
  }
  rpc::FileChunk chunk{entry.name};
  read_in_pieces(path, [&](std::string_view bytes) {
    chunk.bytes.insert(chunk.bytes.end(), bytes.begin(), bytes.end());
    if (chunk.bytes.size() * ranks.size() < bytes_at_once) return;
    leader_.ask_each(ranks, chunk);
    chunk.bytes.clear();
  });
  chunk.sha256 = sha256;
  leader_.ask_each(ranks, chunk);
}

void LayerSender::serve(const std::vector<int>& ranks) {
  std::map<int, rpc::ModelFiles> offers;
  for (const int rank : ranks) offers[rank] = offer_to(rank);
  std::map<std::string, std::vector<int>> takers;
  for (const auto& [rank, missing] : leader_.ask(std::move(offers))) {
    double bytes = 0;
    for (const std::string& name : missing.names) {
      takers[name].push_back(rank);
      bytes += static_cast<double>(entry_of(name).bytes);
    }
    if (missing.names.empty()) continue;
    console_.note(fmt::format("sending {} ({}) to {}", counted(std::ssize(missing.names), "file"),
                              format_bytes(bytes), leader_.hosts()[rank].name));
  }
  for (const auto& [name, those] : takers) send_file(entry_of(name), those);
}

void LayerSender::send_layers(const std::map<int, std::set<int>>& layers) {
  // The ranks of one host come one after another, as they may share a cache.
  std::vector<std::vector<int>> waves;
  std::map<std::string, std::size_t> served;
  std::set<int> all;
  for (const auto& [rank, own] : layers) {
    const std::size_t wave = served[leader_.hosts()[rank].self.hostname]++;
    if (wave == waves.size()) waves.emplace_back();
    waves[wave].push_back(rank);
    layers_[rank].insert(own.begin(), own.end());
    all.insert(own.begin(), own.end());
  }
  fetch_weights(setup_.model, all, console_);
  for (const std::vector<int>& wave : waves) serve(wave);
}

void LayerSender::send_inputs(int rank, int layer, const Bundle& inputs) {
  leader_.ask_each({rank}, rpc::LayerInputs{layer, rpc::Values::of(inputs)});
}

rpc::MissingFiles LayerInbox::consider(const rpc::ModelFiles& offer, const std::string& host) {
  files_ = offer.files;
  setup_.description.batch_size = offer.batch_size;
  setup_.description.generation = offer.generation;
  setup_.description.training = offer.training;
  fs::path folder = offer.is_in_cache ? cache_folder() / offer.folder : fs::path(offer.folder);
  rpc::MissingFiles missing;
  if (!std::ranges::all_of(files_, [&](const auto& entry) { return is_there(entry, folder); })) {
    folder = received_layers(offer.model_name, offer.model_hash);
    unfinished_ = folder / (".receiving-" + hash_of(host));
    std::uint64_t bytes = 0;
    for (const rpc::FileEntry& entry : files_) {
      if (is_there(entry, folder)) continue;
      missing.names.push_back(entry.name);
      bytes += entry.bytes;
    }
    check_disk(cache_folder(), bytes, "its layers", "make room, or set XDG_CACHE_HOME there");
  }
  setup_.model = {folder, offer.manifest, hold_folder(folder), offer.is_trusted};
  return missing;
}

void LayerInbox::take(const rpc::FileChunk& chunk) {
  const auto entry = std::ranges::find(files_, chunk.name, &rpc::FileEntry::name);
  if (entry == files_.end()) throw Error("it was sent " + chunk.name + ", which was not offered");
  const fs::path path = setup_.model.path / fs::path(chunk.name).filename();
  try {
    if (!writing_) {
      writing_ =
          UniqueFd(::open(unfinished_.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
    }
    const std::string_view text(reinterpret_cast<const char*>(chunk.bytes.data()),
                                chunk.bytes.size());
    if (!writing_ || !write_all(writing_.get(), text))
      throw os_error("cannot write " + path.string());
    if (chunk.sha256.empty()) return;
    writing_.reset();
    if (sha256_of(unfinished_) != chunk.sha256) {
      throw Error(chunk.name +
                  " arrived with another hash than it had; if it was being changed, "
                  "run the command again");
    }
    if (chunk.sha256 != entry->sha256)
      OutputFile(receipt_of(path), OutputFile::read_first)
          .replace(receipt_for(*entry, chunk.sha256));
    fs::rename(unfinished_, path);
  } catch (...) {
    ::unlink(unfinished_.c_str());
    throw;
  }
}

void LayerInbox::take(const rpc::LayerInputs& inputs) {
  setup_.inputs[inputs.layer] = std::make_shared<Bundle>(inputs.values.published());
}

}  // namespace shardprof::fleet
