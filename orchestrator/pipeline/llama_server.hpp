// The user's own llama-server, for as long as `verify` times it.
//
// It listens on a socket in a private folder, so no other user or host can reach it.
#pragma once

#include "common/messages.hpp"
#include "orchestrator/base/files.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/process/child.hpp"

namespace shardprof {

class LlamaServer {
 public:
  /// It returns once the model is loaded, and throws with the server's own reason if that fails.
  /// `timeout_s` is for the load, and for each conversation.
  LlamaServer(const std::string& model, const std::vector<std::string>& flags, double timeout_s);
  LlamaServer(const LlamaServer&) = delete;
  LlamaServer& operator=(const LlamaServer&) = delete;
  ~LlamaServer();

  /// Sends all the prompts at once, and adds the server's own times for them to `times`. Returns
  /// each user's likeliest tokens.
  msg::Tokens converse(const msg::Tokens& prompts, int tokens, msg::Generated& times);

 private:
  /// Returns the body of the reply. It is empty if the server does not listen yet.
  std::optional<Json> ask(const std::string& request_line, const std::string& body);
  void wait_until_loaded();
  void throw_if_ended();
  void stop() const;
  std::string socket_path() const;

  StagingFolder folder_ = StagingFolder::temporary();
  UniqueFd folder_fd_ = open_folder(folder_.path());
  double timeout_s_;
  int pid_ = 0;  // It is 0 once the server has been reaped.
};

}  // namespace shardprof
