#include <fmt/format.h>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/model/manifest_file.hpp"
#include "orchestrator/process/signals.hpp"
#include "orchestrator/report/table.hpp"

namespace shardprof {

int run(const SplitCommand& command, Console& console) {
  catch_signals();
  for (const TensorSpec& spec : command.options.inputs) check_tensor_size(spec, 1);
  Spawner spawner({.setup = {.libraries = command.libraries}});
  split_into(command.folder, command.model, command.options, spawner);

  const Manifest manifest = read_manifest(fs::path(command.folder) / manifest_name);
  Table table({{"layer", Table::Look::number}, {"name"}, {"weights", Table::Look::number}});
  int number = 0;
  for (const LayerInfo& layer : manifest.layers) {
    table.add({std::to_string(++number), layer.name,
               format_bytes(static_cast<double>(layer.weights_bytes))});
  }
  print_result(table.render(Style::of(STDOUT_FILENO)));
  console.note(fmt::format("wrote {} layers to {}", number, command.folder));
  return 0;
}

}  // namespace shardprof
