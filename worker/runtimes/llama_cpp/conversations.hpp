// Runs a plan in llama.cpp itself, and turns text into its tokens and back.
#pragma once

#include "common/messages.hpp"

namespace shardprof::llama {

msg::RanPlan run_plan(const msg::RunPlan& request);

msg::Ids encode_text(const msg::EncodeText& request);
msg::Text decode_ids(const msg::DecodeIds& request);

}  // namespace shardprof::llama
