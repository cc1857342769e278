#include "orchestrator/system/installation.hpp"

#include <cstdlib>

#include "common/error.hpp"

namespace shardprof {
namespace {

fs::path program_folder() { return fs::read_symlink("/proc/self/exe").parent_path(); }

fs::path share_folder() {
  fs::path folder = program_folder().parent_path() / "share" / "shardprof";
  if (!fs::exists(folder)) {
    throw Error("exporting needs the folder " + folder.string() +
                "; copy it along with the programs");
  }
  return folder;
}

}  // namespace

std::string version() { return SHARDPROF_VERSION; }

fs::path worker_program() { return program_folder() / "shardprof-worker"; }

fs::path presets_folder() { return share_folder() / "configs" / "models"; }

fs::path exporter_folder() { return share_folder() / "python"; }

std::string python_program() {
  const char* chosen = std::getenv("SHARDPROF_PYTHON");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  return fs::exists(SHARDPROF_PYTHON) ? SHARDPROF_PYTHON : "python3";
}

}  // namespace shardprof
