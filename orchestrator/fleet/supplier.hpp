// Gets hosts ready to measure some of the layers, without the layers before those.
#pragma once

#include "orchestrator/fleet/inventory.hpp"
#include "orchestrator/fleet/share_model.hpp"
#include "orchestrator/profile/host.hpp"

namespace shardprof::fleet {

class Supplier {
 public:
  /// `host` is rank 0's, which makes each layer's input. With no `classes`, all layers are
  /// measured.
  Supplier(const ProfileSetup& setup, LayerClasses classes, const Descriptions& descriptions,
           ProfileHost& host, Leader& leader, Console& console);

  const LayerFolder& model() const { return setup_.model; }
  const LayerClasses& classes() const { return classes_; }

  /// Sends each rank the files and inputs of its tasks. It takes out a task for which no input can
  /// be made, and says why.
  void supply(std::map<int, rpc::Measure>& requests);

 private:
  bool holds(int rank, int layer) const;

  const ProfileSetup& setup_;
  LayerClasses classes_;
  const Descriptions& descriptions_;
  ProfileHost& host_;
  Console& console_;
  LayerSender sender_;
};

}  // namespace shardprof::fleet
