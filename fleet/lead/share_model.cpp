#include "fleet/lead/share_model.hpp"

#include <fmt/format.h>

#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/sha256.hpp"
#include "orchestrator/model/cache.hpp"

namespace shardprof::fleet {
namespace {

letter::Offer offer_of(const ProfileSetup& setup) {
  const fs::path& folder = setup.model.path;
  letter::Offer offer{.model_name = setup.description.model_name,
                      .model_hash = setup.description.settings.text_or("model_hash", ""),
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
  letter::Piece piece{path.filename()};
  read_in_pieces(path, [&](std::string_view bytes) {
    piece.bytes.insert(piece.bytes.end(), bytes.begin(), bytes.end());
    if (piece.bytes.size() * ranks.size() < bytes_at_once) return;
    leader.ask_each(ranks, piece);
    piece.bytes.clear();
  });
  piece.is_last = true;
  leader.ask_each(ranks, piece);
}

void serve(const letter::Offer& offer, const fs::path& folder, const std::vector<int>& ranks,
           Leader& leader, Console& console) {
  std::map<std::string, std::vector<int>> takers;
  for (const auto& [rank, lacking] : leader.ask_each(ranks, offer)) {
    double bytes = 0;
    for (const std::string& name : lacking.names) {
      takers[name].push_back(rank);
      bytes += static_cast<double>(fs::file_size(folder / name));
    }
    if (lacking.names.empty()) continue;
    console.note(fmt::format("sending {} ({}) to {}", counted(std::ssize(lacking.names), "file"),
                             format_bytes(bytes), leader.hosts()[rank].name));
  }
  for (const auto& [name, those] : takers) send_file(folder / name, those, leader);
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
  const letter::Offer offer = offer_of(setup);
  for (const std::vector<int>& wave : waves) serve(offer, setup.model.path, wave, leader, console);

  const Bundle& inputs = *setup.inputs.at(1);
  const Mapping mapping = inputs.segment.map_read_only();
  const auto* first = reinterpret_cast<const std::uint8_t*>(mapping.bytes().data());
  const letter::ModelInputs request{setup.description.batch_size, inputs.layout,
                                    Bytes(first, first + mapping.bytes().size())};
  for (const int rank : ranks) leader.ask_each({rank}, request);
}

}  // namespace shardprof::fleet
