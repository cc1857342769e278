#include "fleet/survey/roll_call.hpp"

#include <fmt/format.h>

#include "fleet/survey/types.hpp"

namespace shardprof::fleet {
namespace {

/// What was free on the rank's device when it started, shared evenly among the ranks on that.
double memory_of(int rank, const Hosts& hosts, const Descriptions& descriptions) {
  const auto device_of = [&](int one) {
    const letter::Description& description = descriptions.at(one);
    const auto& accelerator = description.accelerator;
    const std::string device = description.settings.text_or("device", "");
    return std::pair(hosts[one].self.machine,
                     accelerator && !accelerator->bus_id.empty() ? accelerator->bus_id : device);
  };
  const auto sharers = std::ranges::count_if(
      descriptions, [&](const auto& other) { return device_of(other.first) == device_of(rank); });
  const letter::Description& own = descriptions.at(rank);
  auto bytes = static_cast<double>(hosts[rank].self.available_bytes);
  if (own.accelerator) {
    // The worker that asked held a context, which a plan counts in each stage's memory.
    const yaml::Node* context = own.runtime.find("device_bytes");
    bytes = static_cast<double>(own.accelerator->free_bytes) +
            (context != nullptr ? context->as_quantity() : 0);
  }
  return bytes / static_cast<double>(sharers);
}

/// By host, from every rank's --type HOST=NAME.
std::map<std::string, std::string> given_types(const Hosts& hosts) {
  std::map<std::string, std::string> given;
  for (const Host& host : hosts) {
    for (const auto& [name, type] : host.self.types) {
      rank_of(name, hosts);
      const std::string& first = given.try_emplace(name, type).first->second;
      if (first == type) continue;
      throw UsageError(
          fmt::format("--type makes {} both {} and {}; give it one", name, first, type));
    }
  }
  return given;
}

}  // namespace

std::vector<HostRecord> call_roll(const Hosts& hosts, const Descriptions& descriptions,
                                  const std::vector<HostRecord>& earlier) {
  const std::map<std::string, std::string> given = given_types(hosts);
  std::vector<HostRecord> records;
  for (const auto& [rank, description] : descriptions) {
    const Host& host = hosts[rank];
    const std::string type = given.contains(host.name) ? given.at(host.name) : host.self.type;
    HostRecord record{.name = host.name,
                      .kind = type.empty() ? kind_of(description) : type,
                      .is_given = !type.empty(),
                      .memory_bytes = memory_of(rank, hosts, descriptions)};
    const auto known = std::ranges::find(earlier, host.name, &HostRecord::name);
    if (known != earlier.end() && known->kind == record.kind) {
      record.type = known->type;
      record.common_s = known->common_s;
    }
    records.push_back(std::move(record));
  }
  std::ranges::copy_if(earlier, std::back_inserter(records), [&](const HostRecord& record) {
    return std::ranges::count(hosts, record.name, &Host::name) == 0;
  });
  return records;
}

}  // namespace shardprof::fleet
