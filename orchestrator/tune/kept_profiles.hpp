// The profiles that `tune` takes of GGUF files, and keeps for later questions.
//
// They lie beside the headers' copies, as GENERATION/DEVICE/TENSORS-ATTENTION.yml. One that is not
// finished has another ending, and is resumed. The profiles in one folder are of one model on one
// device, so a new one takes over the rows of the layers that it has in common with them.
#pragma once

#include "orchestrator/model/gguf_headers.hpp"
#include "orchestrator/profile/profile.hpp"
#include "orchestrator/tune/hardware.hpp"

namespace shardprof {

class KeptProfiles {
 public:
  KeptProfiles(const TuneRequest& request, std::vector<FoundDevice> devices, Console& console);

  const std::vector<FoundDevice>& devices() const { return devices_; }

  /// Returns a type for each device that has room, with the file's results on it. It measures those
  /// that it lacks. `name` is for the progress and the results.
  Cluster cluster_for(const HeaderCopy& header, const std::string& name);

  /// All of a model's files attend alike, so the others need not be measured without it.
  void settle_on_flash_attention(const HeaderCopy& header) { settled_.insert(header.model.path); }

 private:
  void leave_out(const FoundDevice& device, const std::string& cause);
  bool may_use(const fs::path& results) const;
  fs::path folder_of(const FoundDevice& device, const HeaderCopy& header,
                     const GenerationRequest& generation) const;
  std::optional<fs::path> finished_on(const FoundDevice& device, const HeaderCopy& header,
                                      const GenerationRequest& generation) const;
  GenerationRequest generation_for(const HeaderCopy& header) const;
  fs::path profile_on(const FoundDevice& device, const HeaderCopy& header, const std::string& name,
                      const GenerationRequest& generation);

  const TuneRequest& request_;
  std::vector<FoundDevice> devices_;
  Console& console_;
  std::set<fs::path> settled_;
  std::set<fs::path> measured_;  // These are the results of this run.
  std::set<std::string> left_out_;
  std::set<std::string> repeated_;  // These warnings of earlier runs have been given again.
};

/// Returns the rule for passes that `tune` measures by.
StoppingRule brief_rule(const TuneRequest& request);

/// Like `run_profile`, but it shows no table, and an interruption says that all is kept.
bool run_brief_profile(const ProfileRequest& request, Console& console);

}  // namespace shardprof
