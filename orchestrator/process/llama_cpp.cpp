#include "orchestrator/process/llama_cpp.hpp"

#include <fstream>
#include <regex>
#include <set>

#include "common/text.hpp"
#include "orchestrator/base/installation.hpp"

namespace shardprof {
namespace {

constexpr std::array llama_programs{"llama-completion", "llama-server", "llama-cli", "llama-bench"};

bool has_llama_programs(const fs::path& folder) {
  return std::ranges::any_of(
      llama_programs, [&](const char* name) { return !find_program(folder / name).empty(); });
}

/// A prefix has them in bin, a checkout in build/bin, and a release archive in a folder of its own.
fs::path llama_programs_within(const fs::path& named) {
  for (const fs::path& folder : {named, named / "bin", named / "build/bin"}) {
    if (has_llama_programs(folder)) return folder;
  }
  std::set<std::string> found;
  std::error_code absent;
  for (const fs::path& inner : fs::directory_iterator(named, absent)) {
    for (const fs::path& folder : {inner, inner / "bin"}) {
      if (has_llama_programs(folder)) found.insert(folder);
    }
  }
  if (found.size() == 1) return *found.begin();
  if (found.empty()) {
    throw Error(named.string() +
                " has none of llama.cpp's programs; give --llama-cpp the folder with llama-server, "
                "or a checkout that has been built");
  }
  throw Error(named.string() + " has several builds of llama.cpp (" + join(found, ", ") +
              "); give --llama-cpp one of them");
}

/// Its programs take these variables as flags, and so would not run what the results say.
void forget_llama_variables() {
  std::vector<std::string> names;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string entry = *each;
    if (entry.starts_with("LLAMA_ARG_") || entry.starts_with("LLAMA_API_KEY"))
      names.push_back(entry.substr(0, entry.find('=')));
  }
  for (const std::string& name : names) ::unsetenv(name.c_str());
}

void refuse_unless_measurable(const fs::path& program) {
  std::string start(2, ' ');
  if (std::ifstream(program).read(start.data(), 2) && start == "#!") return;
  // The loader then lists the libraries, and does not run the program.
  const ProgramResult listed = run_program({.program = program,
                                            .arguments = {"--version"},
                                            .environment = {{"LD_TRACE_LOADED_OBJECTS", "1"}},
                                            .joins_errors = true});
  if (!listed.has_succeeded() || listed.output.find("not found") != std::string::npos) {
    throw Error("a library of llama.cpp is missing or damaged, as `ldd " + program.string() +
                "` shows; add its folder to LD_LIBRARY_PATH, or install llama.cpp again");
  }
  if (listed.output.find("libllama.") != std::string::npos) return;
  throw Error(
      program.string() +
      " is linked statically, so its layers cannot be timed; use a release of llama.cpp, or "
      "build it with -DBUILD_SHARED_LIBS=ON, which is its default");
}

}  // namespace

fs::path llama_cpp_folder() {
  if (const std::string named = variable(llama_cpp_variable); !named.empty())
    return llama_programs_within(fs::absolute(expand_home(named)));
  for (const char* name : llama_programs) {
    if (const fs::path found = find_program(name); !found.empty())
      return fs::canonical(found).parent_path();
  }
  if (fs::path own = own_llama_cpp_folder(); has_llama_programs(own)) return own;
  throw Error(
      "GGUF files need llama.cpp, and there is none on the PATH; name yours with --llama-cpp DIR, "
      "or in a checkout of shardprof run `make llama-cpp`");
}

Launch llama_cpp_launch(const std::string& program, std::vector<std::string> arguments) {
  const fs::path folder = llama_cpp_folder();
  if (find_program(folder / program).empty()) {
    throw Error("the llama.cpp in " + folder.string() + " has no " + program +
                "; build that too, or if it is from before December 2025, update it");
  }
  forget_llama_variables();
  // When llama.cpp aborts, it would start a debugger to print where.
  return {folder / program, std::move(arguments), {{"GGML_NO_BACKTRACE", "1"}}};
}

Launch llama_worker_launch() {
  Launch launch = llama_cpp_launch("llama-completion", {"--serve"});
  const fs::path worker = llama_worker_library();
  if (!fs::exists(worker))
    throw Error("GGUF files need " + worker.string() + "; copy it along with the programs");
  static std::string measurable;
  if (measurable != launch.program) refuse_unless_measurable(launch.program);
  measurable = launch.program;
  // A path in LD_PRELOAD could not have a space.
  for (const auto& [name, own] : {std::pair{"LD_PRELOAD", worker.filename().string()},
                                  {"LD_LIBRARY_PATH", worker.parent_path().string()}}) {
    const std::string users = variable(name);
    launch.environment[name] = users.empty() ? own : std::string(users).append(":").append(own);
  }
  return launch;
}

std::vector<fs::path> llama_config_files() {
  const std::string named = variable("XDG_CONFIG_HOME");
  const fs::path own = named.empty() ? fs::path(variable("HOME")) / ".config" : fs::path(named);
  std::vector<fs::path> files{"/etc/llama.cpp/config.ini", own / "llama.cpp/config.ini"};
  std::error_code absent;
  std::erase_if(files, [&](const fs::path& file) { return !fs::exists(file, absent); });
  return files;
}

std::string rpc_server_name() {
  constexpr const char* newest = "ggml-rpc-server";
  try {
    return fs::exists(llama_cpp_folder() / "rpc-server") ? "rpc-server" : newest;
  } catch (const Error&) {
    return newest;
  }
}

std::string cause_in_log(const std::string& log) {
  const std::regex failure(R"(\berror\b|failed|GGML_ASSERT|crashed|^\S+ E )", std::regex::icase);
  const std::regex stamp(R"(^[\d.]+ [A-Z] )");
  const std::vector<std::string> lines = split(trim(log), '\n');
  const auto found = std::ranges::find_if(lines, [&](const std::string& line) {
    return line.size() < 1000 && std::regex_search(line, failure);
  });
  if (lines.empty()) return "";
  return valid_utf8(
      std::regex_replace(trim(found != lines.end() ? *found : lines.back()), stamp, ""));
}

}  // namespace shardprof
