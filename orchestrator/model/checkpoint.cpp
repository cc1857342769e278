#include "orchestrator/model/checkpoint.hpp"

#include <fmt/format.h>
#include <fstream>

#include "common/hasher.hpp"
#include "common/text.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/base/units.hpp"
#include "orchestrator/model/exporter.hpp"

namespace shardprof {

void fetch_weights(const LayerFolder& model, const std::set<int>& layers, Console& console) {
  const Manifest& manifest = model.manifest;
  std::set<std::string> lacking;
  for (const int layer : layers) {
    for (const std::string& name : model.layer(layer).checkpoint_files) {
      if (fs::exists(model.checkpoint() / name)) continue;
      lacking.insert(name);
      if (!manifest.repository.empty()) continue;
      std::error_code no_link;
      const fs::path folder = fs::read_symlink(model.checkpoint(), no_link);
      throw Error(fmt::format("the weights of layer {} are in {}, which is missing; put it back",
                              layer, ((no_link ? model.checkpoint() : folder) / name).string()));
    }
  }
  if (lacking.empty()) return;
  console.note(fmt::format("downloading {} of the weights of {}",
                           counted(std::ssize(lacking), "file"), manifest.repository));
  std::vector<std::string> arguments{model.checkpoint(), manifest.repository,
                                     manifest.model_commit};
  arguments.insert(arguments.end(), lacking.begin(), lacking.end());
  run_python("shardprof_export.hf.fetch", std::move(arguments));
}

std::string digest_of_weights(const fs::path& file) {
  constexpr std::uint64_t whole_up_to_bytes = 1'000'000'000;
  constexpr std::uint64_t header_bytes = 1 << 20;
  constexpr std::uint64_t samples = 4096;
  constexpr std::uint64_t sample_bytes = 4096;
  // Many layers read one file.
  static std::map<std::pair<fs::path, std::string>, std::string> known;
  std::string& digest = known[{file, file_stamp(file)}];
  if (!digest.empty()) return digest;

  const std::uint64_t size = fs::file_size(file);
  std::ifstream stream(file, std::ios::binary);
  Hasher hasher;
  std::string piece;
  const auto add = [&](std::uint64_t offset, std::uint64_t bytes) {
    piece.resize(std::min(bytes, size - offset));
    if (!stream.seekg(static_cast<std::streamoff>(offset)).read(piece.data(), std::ssize(piece)))
      throw os_error("cannot read the weights in " + file.string());
    hasher.add(piece);
  };
  const bool is_sampled = size > whole_up_to_bytes;
  for (std::uint64_t offset = 0; offset < (is_sampled ? 1 : size); offset += header_bytes)
    add(offset, header_bytes);
  for (std::uint64_t sample = 1; is_sampled && sample <= samples; ++sample)
    add((size - sample_bytes) * sample / samples, sample_bytes);
  return digest = hasher.hex();
}

std::map<std::string, std::string> checkpoint_digests(const LayerFolder& model,
                                                      const LayerInfo& layer) {
  std::map<std::string, std::string> digests;
  for (const std::string& name : layer.checkpoint_files) {
    if (fs::exists(model.checkpoint() / name))
      digests[name] = digest_of_weights(model.checkpoint() / name);
  }
  return digests;
}

void embed_weights(LayerFolder& model, const fs::path& progress, Console& console) {
  if (!model.manifest.has_references()) return;
  const std::unique_ptr<Worker> worker = Spawner({}).start();
  std::map<int, fs::path> finished;
  std::set<int> left;
  std::uint64_t left_bytes = 0;
  for (int layer = 1; layer <= model.size(); ++layer) {
    Hasher contents;
    contents.add(worker->ask(msg::HashFiles{{model.file(layer)}}).text);
    // On the hub, the commit is part of that hash.
    if (model.manifest.repository.empty()) {
      for (const auto& [name, digest] : checkpoint_digests(model, model.layer(layer)))
        contents.add(digest);
    }
    finished[layer] = progress / fmt::format("{}-{}", layer, contents.hex());
    if (fs::exists(finished[layer])) continue;
    left.insert(layer);
    left_bytes += model.layer(layer).referenced_bytes;
  }
  check_disk(progress.parent_path(), left_bytes, "the layers",
             "make room, or give the model to `profile -m`, which copies no checkpoint");
  if (std::ssize(left) < model.size()) {
    console.note(fmt::format("resuming, with {} written",
                             counted(model.size() - std::ssize(left), "layer")));
  }
  fetch_weights(model, left, console);
  create_folder(progress);
  const fs::path draft = model.path / "draft";
  try {
    for (const int layer : left) {
      if (console.style().terminal)
        console.set_status(fmt::format("writing layer {} of {}", layer, model.size()));
      worker->ask(msg::EmbedWeights{model.file(layer), draft});
      fs::rename(draft, finished[layer]);
    }
  } catch (const Interrupted&) {
    throw Interrupted(
        "interrupted; the layers so far are kept. Run the same command again to resume");
  }
  console.clear_status();
  for (const auto& [layer, file] : finished) fs::rename(file, model.file(layer));
  fs::remove_all(progress);
  fs::remove(model.checkpoint());
  model.manifest.repository.clear();
  for (LayerInfo& layer : model.manifest.layers) {
    layer.referenced_bytes = 0;
    layer.checkpoint_files.clear();
  }
}

}  // namespace shardprof
