// How each server turns the memory that its devices have left into a cache. The rules are those of
// vLLM 0.32 and SGLang 1.0.
//
// vLLM counts in pages of 16 tokens, or 128 on a CPU, and every stage has as many as the fullest.
// In a block with a window, a request needs pages for the window and for the batches under way.
//
// SGLang counts in tokens. Beside full attention, blocks with a window get 80% as many. Recurrent
// states get 47% of the room.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

namespace shardprof {

/// What one block of the model keeps for a request, on one rank.
struct CachePart {
  std::size_t stage = 0;
  std::int64_t token_bytes = 0;
  std::int64_t window = 0;       // It is 0 for full attention.
  std::int64_t state_bytes = 0;  // A recurrent block has these in place of bytes for each token.
};

struct CacheQuestion {
  std::vector<CachePart> parts;
  std::vector<double> room_bytes;  // Each stage has so much for the cache. It may be infinite.
  int context = 0;
  int sequences = 0;
  int batch_tokens = 0;
  bool is_on_cpu = false;
  bool takes_all = true;  // Otherwise it is no larger than the sequences can fill.
};

/// A pool of pages, from which a request takes some for each group of the model's blocks.
struct ServerCache {
  struct Group {
    std::int64_t page_tokens = 1;
    std::int64_t most_pages = std::numeric_limits<std::int64_t>::max();
  };

  std::vector<Group> groups;
  std::int64_t pages = 0;
  std::int64_t reported_tokens = 0;  // The server logs this as the cache's size.
  bool holds_context = false;        // Otherwise the server does not start.
  int most_sequences = std::numeric_limits<int>::max();
  std::vector<std::int64_t> stage_bytes;
  // A model with both attention and recurrent blocks has one of these, by its server:
  std::int64_t hybrid_page_tokens = 0;
  std::int64_t state_slots = 0;

  std::int64_t pages_for(std::int64_t tokens) const;
};

ServerCache vllm_cache(const CacheQuestion& question);
ServerCache sglang_cache(const CacheQuestion& question);

}  // namespace shardprof
