// Which module each operator of a layer came from.
//
// A layer's file has one flat method, and saving keeps nothing of a node but its kind and its
// place. So the file lists a line "kind module" per operator, and the nth of a kind is matched with
// the nth.
#pragma once

#include "worker/split/flat_model.hpp"

namespace shardprof {

std::string list_owners(const FlatModel& model, const std::vector<jit::Node*>& nodes);

/// Sets the owners of a layer that has been loaded and flattened. A kind of operator of which it
/// has another number than are listed gets none.
void restore_owners(FlatModel& layer, const std::string& listed);

}  // namespace shardprof
