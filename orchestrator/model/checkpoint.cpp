#include "orchestrator/model/checkpoint.hpp"

#include <fmt/format.h>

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

std::string checkpoint_stamp(const LayerFolder& model, const LayerInfo& layer) {
  if (!model.manifest.repository.empty()) return "";
  return hash_of(join(layer.checkpoint_files, " ", [&](const std::string& name) {
    std::error_code absent;
    return fmt::to_string(
        fs::last_write_time(model.checkpoint() / name, absent).time_since_epoch().count());
  }));
}

void embed_weights(LayerFolder& model, const fs::path& progress, Console& console) {
  if (!model.manifest.has_references()) return;
  const std::unique_ptr<Worker> worker = Spawner({}).start();
  std::map<int, fs::path> finished;
  std::set<int> left;
  std::uint64_t left_bytes = 0;
  for (int layer = 1; layer <= model.size(); ++layer) {
    finished[layer] = progress / fmt::format("{}-{}{}", layer,
                                             worker->ask(msg::HashFiles{{model.file(layer)}}).text,
                                             checkpoint_stamp(model, model.layer(layer)));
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
