#include "orchestrator/results/merge.hpp"

#include <fmt/format.h>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/document.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/results/results_file.hpp"

namespace shardprof {

int run(const MergeCommand& command, Console& console) {
  std::vector<NamedResults> parts;
  parts.reserve(command.parts.size() + 1);
  for (const std::string& path : command.parts) parts.push_back({path, read_results(path)});

  const OutputFile output(command.output);
  std::vector<std::string> notes;
  Results merged;
  output.update([&] {
    // It comes first, since its rows are the only ones that this command could destroy.
    if (fs::exists(output.path()) && !fs::is_empty(output.path())) {
      std::erase_if(parts,
                    [&](const auto& part) { return fs::equivalent(part.name, output.path()); });
      parts.insert(parts.begin(), {command.output, read_results(command.output)});
    }
    merged = merge_results(parts, notes);
    return write_document(results_to_yaml(merged));
  });
  for (const std::string& note : notes) console.warning(note);
  console.note(fmt::format("wrote {} of {} layers to {}", merged.layer_rows.size(), merged.layers,
                           command.output));
  return 0;
}

}  // namespace shardprof
