#include <fmt/format.h>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/convert/pipedream.hpp"
#include "orchestrator/io/output_file.hpp"
#include "orchestrator/results/whole_profile.hpp"

namespace shardprof {
namespace {

/// True if it replaced an entry.
bool extend(const OutputFile& output, const ConvertCommand& command, const Results& results) {
  bool replaced = false;
  output.update([&] {
    return yaml::in_file(command.output, [&] {
      yaml::Node file;
      if (fs::exists(output.path())) file = yaml::parse(read_file(output.path()));
      replaced = command.target == ConvertCommand::Target::models
                     ? add_model(file, results, command.overwrite)
                     : add_device_profile(file, command.type, results, command.overwrite);
      return yaml::emit(file);
    });
  });
  return replaced;
}

}  // namespace

int run(const ConvertCommand& command, Console& console) {
  const Results results = read_whole_profile(command.results);
  const OutputFile output(command.output);
  if (command.target == ConvertCommand::Target::pipedream) {
    if (fs::exists(output.path()) && !fs::is_empty(output.path()) &&
        !read_file(output.path()).starts_with("node")) {
      throw Error(command.output + " exists and is not a PipeDream graph; check -o");
    }
    output.replace(pipedream_graph(results));
    console.note("wrote " + command.output);
    const std::string lacking =
        layers_where(results, [](const Row* row) { return !row->insight.backward_s; });
    if (!lacking.empty()) {
      console.warning("the backward time is 0 for " + lacking +
                      "; run profile again with --backward");
    }
  } else {
    console.note(fmt::format(
        fmt::runtime(extend(output, command, results) ? "replaced {} in {}" : "added {} to {}"),
        results.model_name, command.output));
  }
  return 0;
}

}  // namespace shardprof
