#include "orchestrator/model/model_source.hpp"

#include "orchestrator/model/cache.hpp"

namespace shardprof {

LayerFolder prepare_layers(const ModelSource& source, Spawner& spawner, Console& console) {
  if (source.file && fs::is_directory(*source.file)) return open_layer_folder(*source.file);

  Hasher key;
  hash_split(source.split, key);
  if (source.file) {
    key.add(spawner.start()->ask(msg::Identify{{source.file->string()}}).hash);
  } else {
    hash_export(source.exported, key);
  }
  const std::string label = source.file ? source.file->filename().string() : source.exported.source;
  return open_layer_folder(
      cached_layers(label, key.hex(), [&](const fs::path& layers, const fs::path& scratch) {
        const fs::path model = source.file.value_or(scratch / "model.pt");
        if (!source.file) {
          console.note("exporting " + label + " (once; the layers are cached)");
          export_model(source.exported, model);
        }
        console.note("splitting " + label);
        split_into(layers, model, source.split, spawner);
      }));
}

}  // namespace shardprof
