#include <fmt/format.h>

#include <algorithm>

#include "common/text.hpp"
#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {
namespace {

using Look = Table::Look;

/// Names are printed whole, indented by depth, so that they can be pasted into --at.
Table modules_table(const msg::ModuleTree& tree) {
  Table table({{"module"}, {"type"}, {"weights", Look::number}, {"calls", Look::number}, {""}});
  for (const msg::ModuleInfo& module : tree.modules) {
    const std::string indent(2 * (std::ranges::count(module.name, '.') + 1), ' ');
    table.add({module.name.empty() ? "(model)" : indent + module.name, module.type,
               format_bytes(static_cast<double>(module.weights_bytes)),
               std::to_string(module.calls),
               module.obstacle.empty() ? "" : "no cut: " + module.obstacle});
  }
  return table;
}

Table layers_table(const Manifest& manifest) {
  Table table({{"layer", Look::number}, {"name"}, {"kind"}, {"weights", Look::number}, {"sends"}});
  int number = 0;
  for (const LayerInfo& layer : manifest.layers) {
    table.add(
        {std::to_string(++number), layer.name, layer.kind,
         format_bytes(static_cast<double>(layer.weights_bytes)),
         join(layer.outputs, " ", [](const TensorSpec& spec) { return to_string(spec.dims); })});
  }
  return table;
}

}  // namespace

int run(const SplitCommand& command, Console& console) {
  catch_signals();
  Spawner spawner({.setup = {.libraries = command.libraries}});
  const Style style = Style::of(STDOUT_FILENO);
  if (command.list) {
    print_result(
        modules_table(spawner.start()->ask(msg::ListModules{command.model})).render(style));
    return 0;
  }
  const Manifest manifest = split_into(command.folder, command.model, command.options, spawner);
  print_result(layers_table(manifest).render(style));
  for (const std::string& warning : manifest.warnings) console.warning(warning);
  console.note(fmt::format(
      "wrote {} to {}{}", counted(std::ssize(manifest.layers), "layer"), command.folder,
      manifest.layers.at(0).inputs.empty() ? "; give -s to have them checked against the model"
                                           : ", and checked them against the model"));
  return 0;
}

}  // namespace shardprof
