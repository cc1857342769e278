#include "orchestrator/fleet/inventory.hpp"

#include <fmt/format.h>

#include "orchestrator/base/stored.hpp"
#include "orchestrator/base/yaml.hpp"
#include "orchestrator/fleet/types.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof::fleet {
namespace {

using yaml::Node;

constexpr int format_version = 1;

HostRecord read_host(const Node& node) {
  auto host = from_yaml<HostRecord>(node);
  if (host.type.empty() || host.type.find('/') != std::string::npos) {
    node.at("type").reject("a name that can be part of a file's");
  }
  return host;
}

Node link_to_yaml(const Link& link) {
  Node node;
  node.set("hosts", yaml::list_of(std::vector{link.from, link.to}, yaml::text));
  node.update(to_yaml(link));
  return node;
}

/// What was free on the rank's device when it started, shared evenly among the ranks on that.
double memory_of(int rank, const Hosts& hosts, const Descriptions& descriptions) {
  const auto device_of = [&](int one) {
    const rpc::Description& description = descriptions.at(one);
    const auto& accelerator = description.accelerator;
    const std::string device = description.settings.device.text();
    return std::pair(hosts[one].self.machine,
                     accelerator && !accelerator->bus_id.empty() ? accelerator->bus_id : device);
  };
  const auto sharers = std::ranges::count_if(
      descriptions, [&](const auto& other) { return device_of(other.first) == device_of(rank); });
  const rpc::Description& own = descriptions.at(rank);
  auto bytes = static_cast<double>(hosts[rank].self.available_bytes);
  if (own.accelerator) {
    // The worker that asked held a context, which a plan counts in each stage's memory.
    bytes = static_cast<double>(own.accelerator->free_bytes + own.runtime.device_bytes.value_or(0));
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

Inventory parse_inventory(const std::string& text) {
  const Node root = read_document(text, format_version);
  refuse_unknown_keys(root, {"format_version", "hosts", "links", "written"});
  root.at("format_version");
  // Every run measures the links again.
  return {.hosts = yaml::read_list(root.at("hosts"), read_host),
          .written = from_yaml<decltype(Inventory::written)>(root.section("written"))};
}

std::string inventory_text(const Inventory& inventory) {
  Node root;
  root.set("format_version", yaml::integer(format_version));
  root.set("hosts", to_yaml(inventory.hosts));
  root.set("links", yaml::list_of(inventory.links, link_to_yaml));
  root.set("written", to_yaml(inventory.written));
  return write_document(root);
}

std::vector<HostRecord> list_hosts(const Hosts& hosts, const Descriptions& descriptions,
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
