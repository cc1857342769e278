#include "orchestrator/model/compiler.hpp"

#include "orchestrator/base/installation.hpp"
#include "orchestrator/model/cache.hpp"
#include "orchestrator/model/exporter.hpp"

namespace shardprof {
namespace {

/// A host of a fleet has only some of the layers.
msg::Uncompiled find_uncompiled(const LayerFolder& model, const std::string& device,
                                Spawner& spawner) {
  msg::FindUncompiled request{.device = device};
  for (int layer = 1; layer <= model.size(); ++layer) {
    if (fs::exists(model.file(layer))) request.paths.push_back(model.file(layer));
  }
  msg::Uncompiled found = spawner.start()->ask(request);
  open_compiled_entry(found.folder, found.target);
  return found;
}

void run_compiler(const msg::Uncompiled& wanted, const std::string& device,
                  std::vector<std::string> arguments) {
  if (find_program(python_program()).empty()) {
    throw Error(
        fs::path(wanted.paths.at(0)).filename().string() + " has no code for " + wanted.target +
        ". Compiling it needs Python, but there is no " + python_program() +
        "; set SHARDPROF_PYTHON to one with PyTorch, or split it on a machine like this one");
  }
  arguments.insert(arguments.end(), {"--device=" + device, "--target=" + wanted.target,
                                     "--packages=" + wanted.folder, "--"});
  arguments.insert(arguments.end(), wanted.paths.begin(), wanted.paths.end());
  run_python("shardprof_export.aoti", std::move(arguments));
}

}  // namespace

void compile_layers(const LayerFolder& model, const std::string& device, Spawner& spawner) {
  if (!model.manifest.is_compiled()) return;
  const msg::Uncompiled wanted = find_uncompiled(model, device, spawner);
  if (!wanted.paths.empty()) run_compiler(wanted, device, {});
}

void compile_into_files(const LayerFolder& model, const std::string& device, Spawner& spawner) {
  if (!model.manifest.is_compiled()) return;
  msg::Uncompiled wanted = find_uncompiled(model, device, spawner);
  wanted.paths.clear();
  for (int layer = 1; layer <= model.size(); ++layer) wanted.paths.push_back(model.file(layer));
  run_compiler(wanted, device, {"--embed"});
}

std::string compile_together(const std::vector<msg::LayerFile>& files, const std::string& device,
                             const fs::path& output, const std::string& name, Spawner& spawner) {
  msg::Uncompiled wanted = spawner.start()->ask(msg::FindUncompiled{.device = device});
  std::vector<std::string> arguments{"--stage=" + output.string(), "--stage-name=" + name};
  for (const msg::LayerFile& file : files) {
    wanted.paths.push_back(file.path);
    for (const auto& [weight, bytes] : file.shared_weights)
      arguments.push_back("--shared=" + weight);
  }
  run_compiler(wanted, device, std::move(arguments));
  return wanted.target;
}

}  // namespace shardprof
