#include "fleet/survey/census.hpp"

#include "orchestrator/io/document.hpp"
#include "orchestrator/io/tensor_yaml.hpp"
#include "orchestrator/results/distinct_weights.hpp"

namespace shardprof::fleet {
namespace {

using yaml::Node;

constexpr int format_version = 1;

HostRecord read_host(const Node& node) {
  HostRecord host{.name = node.at("name").as_text(),
                  .kind = node.at("kind").as_text(),
                  .type = node.at("type").as_text(),
                  .memory_bytes = node.at("memory_bytes").as_quantity()};
  if (host.type.empty() || host.type.find('/') != std::string::npos) {
    node.at("type").reject("a name that can be part of a file's");
  }
  if (const Node* time = node.find("common_time")) host.common_s = time->as_quantity();
  return host;
}

Node host_to_yaml(const HostRecord& host) {
  Node node;
  node.set("name", yaml::text(host.name));
  node.set("kind", yaml::text(host.kind));
  node.set("type", yaml::text(host.type));
  if (host.common_s) node.set("common_time", yaml::number(*host.common_s));
  node.set("memory_bytes", bytes_to_yaml(whole_bytes(host.memory_bytes)));
  return node;
}

Node link_to_yaml(const Link& link) {
  Node node;
  node.set("hosts", yaml::list_of(std::vector{link.from, link.to}, yaml::text));
  node.set("bytes_per_s", bytes_to_yaml(whole_bytes(link.bytes_per_s)));
  node.set("latency_s", yaml::number(link.latency_s));
  return node;
}

}  // namespace

Census parse_census(const std::string& text) {
  const Node root = read_document(text, format_version);
  root.at("format_version");
  // Every run measures the links again.
  Census census{yaml::read_list(root.at("hosts"), read_host)};
  for (const Node& file : root.section("written").as_map())
    census.written[file.key] = file.as_text();
  return census;
}

std::string census_text(const Census& census) {
  Node root;
  root.set("format_version", yaml::integer(format_version));
  root.set("hosts", yaml::list_of(census.hosts, host_to_yaml));
  root.set("links", yaml::list_of(census.links, link_to_yaml));
  Node& written = root.set("written", yaml::map());
  for (const auto& [name, hash] : census.written) written.set(name, yaml::text(hash));
  return write_document(root);
}

}  // namespace shardprof::fleet
