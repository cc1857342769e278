#include "orchestrator/report/model_view.hpp"

#include <fmt/format.h>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {

std::string modules_table(const msg::ModuleTree& tree, const Style& style) {
  Table table({{"module"}, {"type"}, {"weights", Look::number}, {"calls", Look::number}, {""}});
  for (const msg::ModuleInfo& module : tree.modules) {
    const std::string indent(2 * (std::ranges::count(module.name, '.') + 1), ' ');
    table.add({module.name.empty() ? "(model)" : indent + module.name, module.type,
               format_bytes(static_cast<double>(module.weights_bytes)),
               std::to_string(module.calls),
               module.obstacle.empty() ? "" : "no cut: " + module.obstacle});
  }
  return table.render(style);
}

std::string manifest_table(const Manifest& manifest, const Style& style) {
  Table table({{"layer", Look::number}, {"name"}, {"kind"}, {"weights", Look::number}, {"sends"}});
  int number = 0;
  for (const LayerInfo& layer : manifest.layers) {
    table.add(
        {std::to_string(++number), layer_label(layer.name, layer.heaviest_module), layer.kind,
         format_bytes(static_cast<double>(layer.weights_bytes)),
         join(layer.outputs, " ", [](const TensorSpec& spec) { return to_string(spec.dims); })});
  }
  return table.render(style);
}

std::string cache_table(const std::vector<CacheEntry>& entries, const Style& style) {
  Table table({{"model"}, {"layers", Look::number}, {"size", Look::number}, {"options"}});
  for (const CacheEntry& entry : entries) {
    table.add({entry.model.empty() ? "(unfinished)" : entry.model, std::to_string(entry.layers),
               format_bytes(static_cast<double>(entry.bytes)), entry.options});
  }
  return table.render_unless_empty(style);
}

std::string cache_summary(const std::vector<CacheEntry>& entries) {
  double bytes = 0;
  for (const CacheEntry& entry : entries) bytes += static_cast<double>(entry.bytes);
  return fmt::format("{} {}, {}, in {}", entries.size(), entries.size() == 1 ? "entry" : "entries",
                     format_bytes(bytes), cache_folder().string());
}

}  // namespace shardprof
