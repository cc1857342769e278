#include "orchestrator/model/presets.hpp"

#include <algorithm>

#include "orchestrator/io/yaml.hpp"
#include "orchestrator/system/installation.hpp"

namespace shardprof {

std::vector<Preset> all_presets() {
  std::vector<Preset> presets;
  for (const fs::directory_entry& entry : fs::directory_iterator(presets_folder())) {
    if (entry.path().extension() != ".yml") continue;
    yaml::in_file(entry.path().string(), [&] {
      const yaml::Node root = yaml::parse(read_file(entry.path()));
      Preset& preset = presets.emplace_back(Preset{entry.path(), {root.at("name").as_text()}});
      if (const yaml::Node* aliases = root.find("aliases")) {
        for (const yaml::Node& alias : aliases->as_list()) preset.names.push_back(alias.as_text());
      }
    });
  }
  std::ranges::sort(presets, {}, &Preset::file);
  return presets;
}

std::optional<Preset> find_preset(const std::string& name) {
  for (const Preset& preset : all_presets()) {
    if (std::ranges::count(preset.names, name) > 0) return preset;
  }
  return std::nullopt;
}

}  // namespace shardprof
