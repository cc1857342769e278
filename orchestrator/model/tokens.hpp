// A decoder's prompts and answers, as ids and as text.
#pragma once

#include "orchestrator/model/layer_folder.hpp"
#include "orchestrator/process/worker.hpp"

namespace shardprof {

/// Seeded ids, other ones for each user, and none that ends a text or pads it.
msg::Tokens made_up_prompts(const Manifest& decoder, int users, int tokens);

// These throw if the model came with no tokenizer.
std::vector<std::int64_t> encode_text(const LayerFolder& decoder, const std::string& text,
                                      Spawner& spawner);
std::string decode_ids(const LayerFolder& decoder, const std::vector<std::int64_t>& ids,
                       Spawner& spawner);

}  // namespace shardprof
