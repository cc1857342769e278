#include "orchestrator/tune/hardware.hpp"

#include <fmt/format.h>

#include "common/hasher.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/process/llama_cpp.hpp"

namespace shardprof {
namespace {

/// A build need not know its commit, and one commit can be built in many ways.
std::string state_of_llama_cpp() {
  const fs::path folder = llama_cpp_folder();
  std::set<std::string> stamps{folder, variable("LD_LIBRARY_PATH")};
  for (const fs::path& libraries : {folder, folder / "../lib"}) {
    std::error_code absent;
    for (const fs::path& file : fs::directory_iterator(libraries, absent)) {
      const std::string name = file.filename();
      if (name.starts_with("libggml") || name.starts_with("libllama"))
        stamps.insert(name + file_stamp(file));
    }
  }
  for (const fs::path& file : llama_config_files()) stamps.insert(read_file(file));
  return join(stamps, "\n");
}

std::string key_of(Results description, const std::string& runtime_state) {
  description.system.os = {};
  description.system.memory_bytes = {};
  Settings& settings = description.settings;
  settings.memory_budget_bytes = settings.device_memory_budget_bytes = {};
  settings.flash_attention = {};
  constexpr std::size_t digits = 12;
  return hash_of(yaml::emit(to_yaml(description.system)) + yaml::emit(to_yaml(settings)) +
                 runtime_state)
      .substr(0, digits);
}

FoundDevice found_device(const std::string& name, const ProfileHost& host,
                         const TuneRequest& request, const std::string& runtime_state) {
  const Results now = host.describe({.iterations = request.iterations}, {});
  FoundDevice device{name, now.system.accelerator.value_or(now.system.cpu.text()), host.request(),
                     key_of(now, runtime_state)};
  Resources& resources = device.resources;
  const bool is_cpu = !now.is_accelerated();
  resources.detected_bytes =
      (is_cpu ? now.system.memory_bytes : now.system.accelerator_memory_bytes).quantity();
  resources.memory_bytes =
      is_cpu && request.memory_bytes ? request.memory_bytes : resources.detected_bytes;
  // Other programs may hold more of a GPU, or less, than when it was profiled.
  if (host.request().setup.llama_cpp)
    resources.runtime_bytes = is_cpu ? now.runtime.resident_bytes : now.runtime.device_bytes;
  return device;
}

/// Like llama.cpp, this takes a GPU under only one backend, and an integrated one only if there is
/// no other.
std::vector<msg::ListedDevice> chosen_among(const std::vector<msg::ListedDevice>& listed,
                                            const std::vector<std::string>& asked) {
  std::vector<msg::ListedDevice> chosen;
  const auto is_chosen = [&](const msg::ListedDevice& device) {
    return std::ranges::count(chosen, device.name, &msg::ListedDevice::name) > 0;
  };
  for (const std::string& name : asked) {
    const auto found =
        std::ranges::find(listed, lower_case(name),
                          [](const msg::ListedDevice& one) { return lower_case(one.name); });
    if (found != listed.end()) {
      if (!is_chosen(*found)) chosen.push_back(*found);
    } else if (lower_case(name) != "cpu" && name != "none") {
      throw UsageError(
          fmt::format("llama.cpp has no device {}; it lists CPU{}", name,
                      join(listed, "", [](const auto& one) { return ", " + one.name; })));
    }
  }
  if (!asked.empty()) return chosen;
  const bool are_all_integrated = std::ranges::all_of(listed, &msg::ListedDevice::is_integrated);
  for (const msg::ListedDevice& device : listed) {
    const auto is_same = [&](const msg::ListedDevice& other) {
      return other.backend != device.backend && other.description == device.description;
    };
    if ((!device.is_integrated || are_all_integrated) && std::ranges::none_of(chosen, is_same))
      chosen.push_back(device);
  }
  return chosen;
}

/// The CPU keeps at least a quarter of the memory that the two have in common.
void share_memory(Resources& cpu, Resources& integrated) {
  const double bytes = std::min(integrated.memory_bytes.value(), 0.75 * cpu.detected_bytes.value());
  integrated.memory_bytes = integrated.detected_bytes = bytes;
  if (!cpu.states_memory()) cpu.memory_bytes = cpu.detected_bytes = *cpu.detected_bytes - bytes;
}

void note_devices(const std::vector<FoundDevice>& devices, Console& console) {
  console.note("found " + join(devices, ", ", [](const FoundDevice& device) {
                 return fmt::format("{} ({}, {})", device.name, trim(device.description),
                                    format_bytes(device.resources.memory_bytes.value_or(0)));
               }));
}

std::string file_name_for(std::string name) {
  std::ranges::replace_if(
      name, [](unsigned char c) { return std::isalnum(c) == 0 && c != '.'; }, '-');
  return name + ".yml";
}

}  // namespace

ClusterType FoundDevice::type_with(const fs::path& results) const {
  ClusterType type{name, results, resources, {name}};
  if (host.setup.llama_cpp) type.rpc = {is_server() ? name : ""};
  return type;
}

std::vector<FoundDevice> find_llama_devices(const TuneRequest& request, Console& console) {
  const std::string state = state_of_llama_cpp();
  HostRequest asked = request.host;
  ProfileHost cpu(asked, console);
  std::vector<FoundDevice> devices{found_device("cpu", cpu, request, state)};
  for (const msg::ListedDevice& listed :
       chosen_among(cpu.spawner().start()->ask(msg::ListDevices{}).devices, request.devices)) {
    asked.device = listed.name;
    devices.push_back(found_device(listed.name, ProfileHost(asked, console), request, state));
    if (listed.is_integrated) share_memory(devices.front().resources, devices.back().resources);
  }
  asked.device = "RPC0";
  for (const std::string& address : request.servers) {
    asked.setup.llama_cpp.value().rpc_servers = {address};
    devices.push_back(found_device(address, ProfileHost(asked, console), request, state));
  }
  note_devices(devices, console);
  return devices;
}

std::vector<FoundDevice> find_torch_devices(const TuneRequest& request, Console& console) {
  HostRequest asked = request.host;
  asked.setup.llama_cpp.reset();
  ProfileHost cpu(asked, console);
  std::vector<std::string> names = request.devices;
  if (names.empty()) {
    try {
      const msg::RuntimeInfo first = cpu.spawner().start_anew()->ask(msg::DescribeRuntime{"cuda"});
      for (int index = 0; index < first.accelerator.value().count; ++index)
        names.push_back(fmt::format("cuda:{}", index));
    } catch (const WorkerFailure&) {
      names.clear();  // There is no GPU, or this PyTorch is for the CPU.
    }
  }
  std::vector<FoundDevice> devices;
  for (const std::string& name : names) {
    if (lower_case(name) == "cpu" || name == "none") continue;
    asked.device = name;
    devices.push_back(found_device(name, ProfileHost(asked, console), request, ""));
  }
  devices.push_back(found_device("cpu", cpu, request, ""));
  note_devices(devices, console);
  return devices;
}

void write_cluster_folder(Cluster cluster, const fs::path& folder) {
  for (ClusterType& type : cluster) {
    const std::string name = file_name_for(type.name);
    OutputFile(folder / name, OutputFile::read_first).replace(read_file(type.results));
    type.results = name;
  }
  OutputFile(folder / "cluster.yml", OutputFile::read_first).replace(cluster_text(cluster));
}

}  // namespace shardprof
