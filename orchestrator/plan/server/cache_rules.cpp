#include "orchestrator/plan/server/cache_rules.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

namespace shardprof {
namespace {

std::int64_t divided_up(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

/// Returns how many of that size the room holds, up to `most`.
std::int64_t count_within(double room_bytes, double bytes, std::int64_t most) {
  if (bytes <= 0) return most;
  return static_cast<std::int64_t>(std::clamp(room_bytes / bytes, 0.0, static_cast<double>(most)));
}

/// More than any memory holds, and still exact as a double.
constexpr std::int64_t countless = std::int64_t{1} << 50;

bool may_take_all(const CacheQuestion& question) {
  return question.takes_all && std::ranges::any_of(question.parts, [&](const CachePart& part) {
           return std::isfinite(question.room_bytes[part.stage]);
         });
}

using PartList = std::vector<CachePart>;

/// vLLM divides blocks of different kinds into groups of one size, each of every so many blocks.
std::vector<PartList> vllm_groups(const PartList& parts) {
  const auto is_like_first = [&](const CachePart& part) {
    return part.window == parts[0].window && (part.state_bytes > 0) == (parts[0].state_bytes > 0);
  };
  if (std::ranges::all_of(parts, is_like_first)) return {parts};
  std::map<std::array<std::int64_t, 3>, PartList> kinds;
  for (const CachePart& part : parts)
    kinds[{part.token_bytes, part.window, part.state_bytes}].push_back(part);
  std::size_t least = parts.size();
  std::size_t most = 0;
  for (const auto& [kind, alike] : kinds) {
    least = std::min(least, alike.size());
    most = std::max(most, alike.size());
  }
  const std::size_t size = 2 * most < 3 * least ? most : least;
  std::vector<PartList> groups;
  for (const auto& [kind, alike] : kinds) {
    const std::size_t first = groups.size();
    const std::size_t count = (alike.size() + size - 1) / size;
    groups.resize(first + count);
    for (std::size_t i = 0; i < alike.size(); ++i) groups[first + i % count].push_back(alike[i]);
  }
  return groups;
}

}  // namespace

std::int64_t ServerCache::pages_for(std::int64_t tokens) const {
  std::int64_t sum = 0;
  for (const auto& [page_tokens, most_pages] : groups)
    sum += std::min(divided_up(tokens, page_tokens), most_pages);
  return sum;
}

ServerCache vllm_cache(const CacheQuestion& question) {
  constexpr std::int64_t state_pages = 2;  // Prefix caching keeps an earlier state too.
  const PartList& parts = question.parts;
  const std::int64_t token_bytes = std::ranges::max(parts, {}, &CachePart::token_bytes).token_bytes;
  const std::int64_t state_bytes = std::ranges::max(parts, {}, &CachePart::state_bytes).state_bytes;
  ServerCache cache;
  std::int64_t page_tokens = question.is_on_cpu ? 128 : 16;
  // A page of attention grows until a state fits in it.
  if (token_bytes > 0 && state_bytes > 0)
    cache.hybrid_page_tokens = page_tokens *= divided_up(state_bytes, page_tokens * token_bytes);

  const std::size_t stages = question.room_bytes.size();
  const std::int64_t tokens_in_flight =
      std::max<std::int64_t>(question.batch_tokens, cache.hybrid_page_tokens) *
      static_cast<std::int64_t>(stages + (question.is_on_cpu ? 0 : 1));
  const std::vector<PartList> groups = vllm_groups(parts);
  std::vector<std::int64_t> page_bytes(stages);
  std::int64_t request_pages = 0;
  for (const PartList& group : groups) {
    const CachePart& kind = group.front();
    const bool is_alone = groups.size() == 1;
    std::vector<std::int64_t> own_bytes(stages);
    for (const CachePart& part : group) {
      own_bytes[part.stage] +=
          is_alone ? page_tokens * part.token_bytes + part.state_bytes
                   : page_tokens * token_bytes + (token_bytes > 0 ? 0 : state_bytes);
      page_bytes[part.stage] = std::max(page_bytes[part.stage], own_bytes[part.stage]);
    }
    if (kind.state_bytes > 0) {
      cache.groups.push_back({1, state_pages});
      request_pages += state_pages;
      continue;
    }
    const std::int64_t tokens = page_tokens * (is_alone ? 1 : token_bytes / kind.token_bytes);
    cache.groups.push_back({tokens});
    if (kind.window == 0) {
      request_pages += divided_up(question.context, tokens);
      continue;
    }
    const auto pages_with = [&](std::int64_t more) {
      return divided_up(std::min<std::int64_t>(kind.window - 1 + more, question.context), tokens) +
             1;
    };
    cache.groups.back().most_pages = pages_with(0);
    request_pages += pages_with(tokens_in_flight);
  }

  // Every stage has as many pages, of which one is never used.
  std::int64_t pages = may_take_all(question) ? countless : question.sequences * request_pages + 1;
  for (std::size_t i = 0; i < stages; ++i)
    pages = count_within(question.room_bytes[i], static_cast<double>(page_bytes[i]), pages);
  for (const std::int64_t bytes : page_bytes) cache.stage_bytes.push_back(pages * bytes);
  cache.pages = pages - 1;
  cache.holds_context = cache.pages >= request_pages;
  cache.reported_tokens = static_cast<std::int64_t>(
      static_cast<double>(pages) / static_cast<double>(request_pages) * question.context);
  return cache;
}

ServerCache sglang_cache(const CacheQuestion& question) {
  constexpr double window_share = 0.8;       // It is its swa_full_tokens_ratio.
  constexpr double state_ratio = 0.9;        // It is its mamba_full_memory_ratio.
  constexpr std::int64_t request_slots = 5;  // Its prefix cache keeps so many states of a request.
  const std::size_t stages = question.room_bytes.size();
  const bool has_full = std::ranges::any_of(question.parts, [](const CachePart& part) {
    return part.token_bytes > 0 && part.window == 0;
  });
  std::vector<double> token_bytes(stages);
  std::vector<double> state_bytes(stages);
  for (const CachePart& part : question.parts) {
    token_bytes[part.stage] +=
        static_cast<double>(part.token_bytes) * (has_full && part.window > 0 ? window_share : 1);
    state_bytes[part.stage] += static_cast<double>(part.state_bytes);
  }
  // Every rank takes the least room that any has.
  double room_bytes = std::ranges::min(question.room_bytes);
  const bool takes_all = may_take_all(question) && std::ranges::max(token_bytes) > 0;
  ServerCache cache{.groups = {{}}};
  if (const double slot_bytes = std::ranges::max(state_bytes); slot_bytes > 0) {
    const std::int64_t most = takes_all ? countless : request_slots * question.sequences + 1;
    cache.state_slots =
        count_within(room_bytes * state_ratio / (1 + state_ratio), slot_bytes, most) - 1;
    cache.most_sequences = static_cast<int>(
        std::clamp<std::int64_t>(cache.state_slots / request_slots, 0, question.sequences));
    room_bytes -= static_cast<double>(cache.state_slots + 1) * slot_bytes;
  }
  cache.pages = cache.reported_tokens =
      count_within(room_bytes, std::ranges::max(token_bytes),
                   takes_all ? countless : std::int64_t{question.sequences} * question.context);
  cache.holds_context = cache.pages >= question.context && cache.most_sequences > 0;
  for (std::size_t i = 0; i < stages; ++i) {
    cache.stage_bytes.push_back(
        std::llround(static_cast<double>(cache.pages) * token_bytes[i] +
                     static_cast<double>(cache.state_slots) * state_bytes[i]));
  }
  return cache;
}

}  // namespace shardprof
