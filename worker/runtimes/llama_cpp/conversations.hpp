// What `verify` asks of llama.cpp beside the server's times: a watched run, a check of the tokens,
// and the model's tokenizer.
#pragma once

#include "common/messages.hpp"

namespace shardprof::llama {

msg::WatchedPlan watch_plan(const msg::WatchPlan& request);
msg::Text check_tokens(const msg::CheckTokens& request);
msg::Ids encode_text(const msg::EncodeText& request);
msg::Text decode_ids(const msg::DecodeIds& request);

}  // namespace shardprof::llama
