#include "orchestrator/process/programs.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "common/error.hpp"
#include "common/text.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

using MinorVersion = std::pair<std::int64_t, std::int64_t>;

/// Of "2.11" or "2.11.0+cu130".
MinorVersion minor_version(const std::string& text) {
  std::vector<std::string> parts = split(text, '.');
  parts.resize(2);
  return {parse_integer(parts[0]).value_or(0), parse_integer(parts[1]).value_or(0)};
}

std::string version_text(const MinorVersion& version) {
  return fmt::format("{}.{}", version.first, version.second);
}

std::set<MinorVersion> versions_with_workers() {
  const std::string start = worker_program().filename().string() + "-";
  std::set<MinorVersion> versions;
  for (const fs::path& file : fs::directory_iterator(worker_program().parent_path())) {
    const std::string name = file.filename();
    if (name.starts_with(start)) versions.insert(minor_version(name.substr(start.size())));
  }
  return versions;
}

std::string torch_version(const fs::path& torch) {
  for (const std::string& line : split(read_file(torch / "version.py"), '\n')) {
    const std::size_t quote = line.find_first_of("'\"");
    if (line.starts_with("__version__") && quote != std::string::npos) {
      return line.substr(quote + 1, line.find(line[quote], quote + 1) - quote - 1);
    }
  }
  throw Error((torch / "version.py").string() + " has no __version__; install PyTorch again");
}

/// Before those that the user has set.
std::map<std::string, std::string> library_path(std::vector<std::string> folders) {
  folders.push_back(variable("LD_LIBRARY_PATH"));
  std::erase(folders, "");
  return {{"LD_LIBRARY_PATH", join(folders, ":")}};
}

/// NVIDIA's packages load some of their libraries by name alone, as NVRTC does its built-ins.
std::vector<std::string> libraries_of(const fs::path& torch) {
  std::set<std::string> nvidia;
  std::error_code absent;
  for (const fs::path& package : fs::directory_iterator(torch.parent_path() / "nvidia", absent)) {
    if (fs::is_directory(package / "lib")) nvidia.insert(package / "lib");
  }
  std::vector<std::string> folders{torch / "lib"};
  folders.insert(folders.end(), nvidia.begin(), nvidia.end());
  return folders;
}

/// Where an MPI that is not the system's keeps its library: beside its launcher, or beside Python.
std::vector<std::string> mpi_folders() {
  std::vector<std::string> folders;
  for (const std::string& name : {std::string("mpirun"), python_program()}) {
    const fs::path program = find_program(name);
    if (program.empty()) continue;
    const fs::path folder = program.parent_path().parent_path() / "lib";
    if (fs::exists(folder / "libmpi.so.40") || fs::exists(folder / "libmpi.so.12"))
      folders.push_back(folder);
  }
  return folders;
}

bool finds_its_libraries(Launch launch) {
  // The loader then lists them, and does not run the program.
  launch.environment["LD_TRACE_LOADED_OBJECTS"] = "1";
  const ProgramResult listed = run_program(std::move(launch));
  return listed.has_succeeded() && listed.output.find("not found") == std::string::npos;
}

}  // namespace

Launch worker_launch(std::vector<std::string> arguments) {
  const std::set<MinorVersion> versions = versions_with_workers();
  if (versions.empty()) return {worker_program(), std::move(arguments)};
  const std::string advice =
      fmt::format("run `pip install 'torch=={}.*'`", version_text(*versions.rbegin()));
  const fs::path torch = variable("SHARDPROF_TORCH");
  if (torch.empty()) throw Error("there is no PyTorch in shardprof's environment; " + advice);
  const std::string version = torch_version(torch);
  if (!versions.contains(minor_version(version))) {
    const char* or_build = minor_version(version) < *versions.begin()
                               ? ""
                               : ", or build shardprof for yours with `pip install "
                                 "--force-reinstall --no-deps` and the "
                                 "address of its source";
    throw Error(fmt::format("this shardprof was built for PyTorch {}, but {} is installed; {}{}",
                            join(versions, ", ", version_text), version, advice, or_build));
  }
  return {worker_program().string() + "-" + version_text(minor_version(version)),
          std::move(arguments), library_path(libraries_of(torch))};
}

std::string worker_library() {
  const fs::path program = worker_launch().program;
  return program.parent_path() / ("lib" + program.filename().string() + ".so");
}

Launch python_launch(const std::string& module, std::vector<std::string> arguments) {
  // Unlike -m, this leaves the working folder off the path, where a profile.py would be imported.
  constexpr const char* start = R"(import sys
sys.path[:] = filter(None, sys.path)
import runpy
runpy.run_module(sys.argv.pop(1), run_name="__main__"))";
  arguments.insert(arguments.begin(), {"-c", start, module});
  const std::string users = variable("PYTHONPATH");
  return {python_program(),
          std::move(arguments),
          {{"PYTHONPATH", exporter_folder().string() + (users.empty() ? "" : ":" + users)}}};
}

Launch python_worker_launch(std::vector<std::string> arguments, bool is_trusted) {
  if (find_program(python_program()).empty()) {
    throw Error("the model runs in its own Python, but this host has no " + python_program() +
                "; set SHARDPROF_PYTHON to one with PyTorch and the model's packages");
  }
  arguments.insert(arguments.begin(), worker_library());
  Launch launch = python_launch("shardprof_export.eager", std::move(arguments));
  if (is_trusted) launch.arguments.emplace_back("--trust-remote-code");
  return launch;
}

Launch fleet_launch(std::vector<std::string> arguments) {
  if (fs::exists(fleet_program())) return {fleet_program(), std::move(arguments)};
  if (versions_with_workers().empty()) {
    throw Error("running on several hosts needs " + fleet_program().string() +
                "; install Open MPI, and build shardprof again");
  }
  // Under another MPI's launcher, every rank would take itself for the only one.
  std::vector<std::string> kinds{"openmpi", "mpich", "mpich-debian"};
  if (!variable("OMPI_COMM_WORLD_SIZE").empty()) {
    kinds.resize(1);
  } else if (!variable("PMI_SIZE").empty()) {
    std::ranges::rotate(kinds, kinds.begin() + 1);
  }
  for (const std::string& kind : kinds) {
    Launch launch{fleet_program().string() + "-" + kind, arguments, library_path(mpi_folders())};
    if (finds_its_libraries(launch)) return launch;
  }
  throw Error(
      "running on several hosts needs Open MPI or MPICH, and the library of neither is found; "
      "install one, or add its folder to LD_LIBRARY_PATH");
}

}  // namespace shardprof
