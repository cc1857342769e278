// Which hosts share one results file.
#pragma once

#include "orchestrator/fleet/inventory.hpp"
#include "orchestrator/fleet/leader.hpp"
#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/fleet/supplier.hpp"

namespace shardprof::fleet {

/// A name that hosts have in common if their hardware and settings are alike, such as
/// "amd-epyc-7b13-8t-3fa2".
std::string kind_of(const rpc::Description& host);

/// Whether the times of two hosts for the same layers are too far apart to stand for each other.
bool differ_in_speed(double a_s, double b_s);

/// Gives each host that lacks one the type of the hosts of its kind that are about as fast, or else
/// a new one, from the fastest on. A kind that was given is a type as it is.
void assign_types(std::vector<HostRecord>& hosts);

/// The layers that all hosts of a kind measure.
LayerRange common_layers(int layers);

/// Deals out items of these costs in order, each to whoever has the least so far. So each run of
/// layers is measured on several hosts, and a small difference between those favours no cut.
std::vector<std::size_t> deal(const std::vector<double>& costs, std::size_t takers);

/// Has hosts of one kind measure the same few layers, gives each host its type, and warns of those
/// that are not like the others.
void settle_types(std::vector<HostRecord>& hosts, Supplier& supplier, Leader& leader,
                  Console& console);

}  // namespace shardprof::fleet
