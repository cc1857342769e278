#include "worker/runtimes/aoti/target.hpp"

#include <ATen/Version.h>
#include <regex>
#include <set>
#include <sys/utsname.h>
#include <torch/version.h>

#include "common/hasher.hpp"
#include "common/os.hpp"
#include "common/text.hpp"
#include "worker/device/device.hpp"

namespace shardprof {
namespace {

constexpr std::size_t short_hash = 8;

std::string architecture() {
  utsname names{};
  ::uname(&names);
  return names.machine;
}

/// The compiler may use all of these. The other flags differ between kernels on one CPU.
const std::set<std::string>& instruction_sets() {
  static const std::set<std::string> found = [] {
    const std::regex of_instructions(
        "sse|avx|amx|apx|fma|f16c|bmi|abm|adx|popcnt|movbe|gfni|aes|sha|clmul|"
        "sve|^sme$|asimd|bf16|i8mm|fphp|atomics|lrcpc|crc32");
    const ProcFile cpu("/proc/cpuinfo");
    std::set<std::string> flags;
    for (const std::string& flag :
         split(cpu.text("flags").value_or(cpu.text("Features").value_or("")), ' ')) {
      if (std::regex_search(flag, of_instructions)) flags.insert(flag);
    }
    return flags;
  }();
  return found;
}

/// The variables that change what Inductor generates.
std::string inductor_settings() {
  std::set<std::string> settings;
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string entry = *each;
    if (entry.starts_with("TORCHINDUCTOR_") && entry.find("CACHE") > entry.find('=') &&
        !entry.starts_with("TORCHINDUCTOR_COMPILE_THREADS=")) {
      settings.insert(entry);
    }
  }
  return join(settings, " ");
}

/// As Inductor names them, such as "AVX512 AVX512_VNNI".
bool has_instructions(const std::string& names) {
  static const std::map<std::string, std::string> kernel_names{
      {"avx512", "avx512f"}, {"neon", "asimd"}, {"sve128", "sve"}, {"sve256", "sve"}};
  return std::ranges::all_of(split(lower_case(names), ' '), [](const std::string& name) {
    const auto other = kernel_names.find(name);
    return name.empty() || name == "invalid_vec_isa" ||
           instruction_sets().contains(other != kernel_names.end() ? other->second : name);
  });
}

}  // namespace

Target::Target(const std::string& device_name)
    : text(c10::str("PyTorch " TORCH_VERSION " on ", architecture(), " with ",
                    at::get_cpu_capability(), " (instructions ",
                    hash_of(join(instruction_sets(), " ")).substr(0, short_hash), ")")) {
  const std::unique_ptr<Device> opened = open_device(device_name);
  device = opened->id();
  if (const auto accelerator = opened->describe()) text += " and " + accelerator->name;
  if (const std::string settings = inductor_settings(); !settings.empty()) text += ", " + settings;
}

std::filesystem::path Target::folder() const {
  return cache_folder() / ("compiled-" + hash_of(text).substr(0, 2 * short_hash)) / "layers";
}

std::string Target::obstacle_to(const std::map<std::string, std::string>& metadata) const {
  const auto stated = [&](const char* key, const std::string& otherwise) {
    return metadata.contains(key) ? metadata.at(key) : otherwise;
  };
  const std::string kind = c10::DeviceTypeName(device.type(), /*lower_case=*/true);
  for (const auto& [key, own] : {std::pair{"AOTI_DEVICE_KEY", kind},
                                 {"AOTI_MACHINE", architecture()},
                                 {"AOTI_PLATFORM", "linux"},
                                 {"shardprof_target", text}}) {
    if (stated(key, own) != own)
      return c10::str("it was compiled for ", stated(key, own), ", but this is ", own);
  }
  const std::string needed = stated("AOTI_CPU_ISA", "");
  return has_instructions(needed) ? "" : "it was compiled for " + needed + ", which this CPU lacks";
}

}  // namespace shardprof
