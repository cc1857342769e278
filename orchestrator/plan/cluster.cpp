#include "orchestrator/plan/cluster.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <regex>
#include <set>

#include "common/limits.hpp"
#include "common/text.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {
namespace {

using yaml::Node;

constexpr int format_version = 1;

std::string host_name(const Node& node) {
  if (node.kind == Node::Kind::plain && node.scalar.find(',') != std::string::npos) {
    throw yaml::BadValue(node.line, fmt::format("'{0}' may be one host or several; write "
                                                "[{0}] for several, or put one's name in quotes",
                                                node.scalar));
  }
  if (trim(node.as_text()).empty()) node.reject("a host's name");
  return node.scalar;
}

std::vector<std::string> read_hosts(const Node& type) {
  const Node& hosts = type.at("hosts");
  if (!parse_number(hosts.scalar)) return read_host_names(hosts);
  return numbered_hosts(type.key, static_cast<int>(hosts.as_int(0, limits::hosts)));
}

std::string type_names(const Cluster& cluster) {
  return join(cluster, ", ", std::mem_fn(&ClusterType::name));
}

constexpr const char* no_server = "local";

std::vector<std::string> read_rpc_addresses(const Node& node, std::size_t hosts) {
  const auto address = [](const Node& item) {
    const std::string word = lower_case(item.as_text());
    if (word == no_server) return std::string();
    return word == unknown_rpc_address ? word : yaml::read_typed(item, parse_rpc_address);
  };
  std::vector<std::string> addresses;
  if (!node.is_scalar()) addresses = yaml::read_list(node, address);
  for (const std::string& part :
       node.is_scalar() ? split(node.as_text(), ',') : std::vector<std::string>()) {
    Node item = node;
    item.scalar = trim(part);
    addresses.push_back(address(item));
  }
  if (addresses.size() != hosts)
    node.reject(
        fmt::format("a list with an address for each host, of which the type has {}", hosts));
  return addresses;
}

/// `earlier` are the types before it.
ClusterType read_type(const Node& node, const fs::path& folder, const Cluster& earlier) {
  ClusterType type{
      .name = node.key, .resources = from_yaml<Resources>(node), .hosts = read_hosts(node)};
  if (const Node* like = node.find_filled("like")) {
    const auto other = std::ranges::find(earlier, like->as_text(), &ClusterType::name);
    if (other == earlier.end()) {
      like->reject("the name of a type above this one" +
                   (earlier.empty() ? "" : ": " + type_names(earlier)));
    }
    type.like = other->like.empty() ? other->name : other->like;
    type.results = other->results;
    type.hand_over = other->hand_over;
    type.resources.fill_from(other->resources);
  }
  if (const Node* costs = node.find_filled("hand_over"))
    type.hand_over = from_yaml<std::vector<HandOver>>(*costs);
  if (const Node* rpc = node.find_filled("rpc"))
    type.rpc = read_rpc_addresses(*rpc, type.hosts.size());
  if (const Node* results = node.find_filled("results")) {
    if (results->as_path().empty()) results->reject_blank();
    type.results = folder / expand_home(results->as_path());
  }
  return type;
}

}  // namespace

std::vector<std::string> read_host_names(const Node& hosts) {
  if (!hosts.is_scalar()) return yaml::read_list(hosts, host_name);
  std::vector<std::string> names = split(hosts.as_text(), ',');
  std::ranges::transform(names, names.begin(), trim);
  // Such as 2,5, or 1,000.
  const auto is_no_name = [](const std::string& name) {
    return name.empty() || parse_number(name);
  };
  if (names.size() == 1 || std::ranges::any_of(names, is_no_name)) {
    hosts.reject("a list of names, such as [a, b]" +
                 std::string(hosts.key == "hosts" ? ", or a count" : ""));
  }
  return names;
}

bool is_rpc_address(const std::string& text) {
  constexpr int last_port = 65535;
  std::smatch found;
  return text.size() <= 300 &&
         std::regex_match(text, found, std::regex(R"(\w[\w.-]*:([1-9]\d{0,4}))")) &&
         std::stoi(found[1]) <= last_port;
}

std::string parse_rpc_address(const std::string& text) {
  if (!is_rpc_address(text)) {
    throw UsageError("'" + text + "' is not an rpc-server's address, such as 192.168.1.7:50052");
  }
  return text;
}

void Resources::fill_from(const Resources& defaults) {
  for_each_field<Resources>([&](const auto& field) {
    if (!(this->*field.member)) this->*field.member = defaults.*field.member;
  });
}

std::vector<std::string> numbered_hosts(const std::string& name, int count) {
  std::vector<std::string> hosts;
  hosts.reserve(count);
  for (int i = 0; i < count; ++i) hosts.push_back(fmt::format("{}-{}", name, i));
  return hosts;
}

AddedHosts parse_added_hosts(const std::string& text) {
  const auto wrong = [&](const std::string& cause) {
    return UsageError(fmt::format("--add {}: {}; write it as in 2:board,memory=8GB", text, cause));
  };
  const std::vector<std::string> parts = split(text, ',');
  const std::string first = parts.empty() ? "" : parts[0];
  const std::size_t colon = std::min(first.find(':'), first.size());
  const std::int64_t count = parse_integer(trim(first.substr(0, colon))).value_or(0);
  if (count < 1 || count > limits::hosts)
    throw wrong(fmt::format("it must start with a number of hosts, from 1 to {}", limits::hosts));
  Node given = yaml::map();
  for (const std::string& part : std::span(parts).subspan(1)) {
    const std::size_t equals = part.find('=');
    if (equals == std::string::npos) throw wrong("'" + part + "' has no value");
    given.set(trim(part.substr(0, equals)), yaml::text(trim(part.substr(equals + 1))));
  }
  try {
    refuse_unknown_keys(
        given, {"memory", "bandwidth", "latency", "runtime_memory", "devices", "interconnect"});
    return {static_cast<int>(count), trim(first.substr(std::min(colon + 1, first.size()))),
            from_yaml<Resources>(given)};
  } catch (const Error& error) {
    throw UsageError(fmt::format("--add {}: {}", text, error.what()));
  }
}

void add_hosts(Cluster& cluster, const AddedHosts& added) {
  const bool has_one = std::ranges::count(cluster, "", &ClusterType::like) == 1;
  const auto other = added.like.empty() && has_one
                         ? cluster.begin()
                         : std::ranges::find(cluster, added.like, &ClusterType::name);
  if (other == cluster.end()) {
    throw UsageError(fmt::format("--add must name one of the types {}, as in {}:{}",
                                 type_names(cluster), added.count, cluster.front().name));
  }
  ClusterType type{"new-" + other->name, other->results, added.resources, {}, other->name};
  for (int number = 2; std::ranges::count(cluster, type.name, &ClusterType::name) > 0; ++number)
    type.name = fmt::format("new{}-{}", number, other->name);
  type.resources.fill_from(other->resources);
  type.hand_over = other->hand_over;
  type.hosts = numbered_hosts(type.name, added.count);
  cluster.push_back(std::move(type));
}

Cluster parse_cluster(const std::string& text, const fs::path& folder) {
  const Keys keys{"types", "format_version"};
  Node root = read_document(text, format_version);
  drop_templates(root, keys);
  refuse_unknown_keys(root, keys);
  Cluster cluster;
  std::set<std::string> hosts;
  std::set<std::string> servers;
  for (const Node& node : root.at("types").as_map()) {
    cluster.push_back(read_type(node, folder, cluster));
    for (const std::string& host : cluster.back().hosts) {
      if (hosts.insert(host).second) continue;
      throw yaml::BadValue(node.at("hosts").line,
                           "the host " + host + " is listed twice; give each device a name");
    }
    for (const std::string& server : cluster.back().rpc) {
      if (!is_rpc_address(server) || servers.insert(server).second) continue;
      throw yaml::BadValue(node.at("rpc").line,
                           server + " is listed twice; give each device a server of its own");
    }
    if (std::ssize(hosts) > limits::hosts) {
      throw yaml::BadValue(node.line, fmt::format("the limit is {} hosts", limits::hosts));
    }
  }
  if (hosts.empty()) throw yaml::BadValue(root.at("types").line, "it lists no hosts");
  return cluster;
}

std::string cluster_text(const Cluster& cluster) {
  Node root;
  root.set("format_version", yaml::integer(format_version));
  Node& types = root.set("types", yaml::map());
  for (const auto& [name, results, resources, hosts, like, rpc, hand_over] : cluster) {
    Node& type = types.set(name, yaml::map());
    type.set("results", yaml::text(results.string()));
    type.update(to_yaml(resources));
    type.set("hosts", yaml::list_of(hosts, yaml::text));
    if (!hand_over.empty()) type.set("hand_over", to_yaml(hand_over));
    if (rpc.empty()) continue;
    type.set("rpc", yaml::list_of(rpc, [](const std::string& address) {
               return yaml::text(address.empty() ? no_server : address);
             }));
  }
  return write_document(root);
}

Cluster read_cluster(const fs::path& path) {
  return yaml::in_file(path.string(),
                       [&] { return parse_cluster(read_file(path), path.parent_path()); });
}

}  // namespace shardprof
