#include "orchestrator/trace/hot_paths.hpp"

#include <algorithm>

#include "common/text.hpp"

namespace shardprof {
namespace {

struct Kind {
  const char* key;
  const char* title;
  const char* parts;  // any of which may be anywhere in a name
  const char* names;  // without the namespace and outer underscores
  const char* advice;
};

/// The first that matches counts.
constexpr Kind kinds[] = {
    {"attention", "attention", "attention attn flash fmha sdp", "",
     "Grows with the square of the sequence: shorten that, or use a fused kernel"},
    {"convolution", "convolution",
     "conv1d conv2d conv3d convolution conv_ _conv2 convolve winograd fprop dgrad wgrad", "",
     "Try channels-last memory, folding the batch norms in, or int8"},
    {"matmul", "matrix products", "gemm gemv matmul linear_ _linear cutlass rnn_ lstm",
     "mm bmm mv dot addmm addbmm baddbmm addmv addmm_activation linear einsum tensordot",
     "Try a larger batch, bfloat16 or int8, or more threads"},
    {"scatter", "scatter and expert routing",
     "scatter index_add index_put index_copy topk sort moe",
     "nonzero one_hot bincount unique unique2",
     "Group the tokens by expert, so that there are few large calls"},
    {"embedding", "embedding and gather", "embedding gather index_select indexselect", "index take",
     "Bound by memory: narrow or quantise the table"},
    {"normalisation", "normalisation", "norm softmax", "mean var std var_mean std_mean",
     "Fold batch norms into their convolutions, or use fused kernels"},
    {"copies", "copies", "copy memcpy memset",
     "to clone contiguous cat stack repeat roll pad constant_pad_nd fill zero",
     "Avoid changes of layout, type and device, and concatenation"},
    {"elementwise", "elementwise",
     "elementwise relu gelu silu sigmoid tanh clamp masked_fill hardswish",
     "add sub rsub mul div neg pow exp log sqrt rsqrt erf abs sin cos where elu mish softplus glu "
     "eq ne lt le gt ge maximum minimum reciprocal addcmul dropout threshold_backward",
     "Bound by memory: fuse chains of them, or use one built-in activation"},
    {"other", "other", "", "", "Pooling, views, allocation and the rest: look at the operators"},
};

bool has_part(const std::string& text, const char* parts) {
  return std::ranges::any_of(split(parts, ' '), [&](const std::string& part) {
    return !part.empty() && text.find(part) != std::string::npos;
  });
}

/// "add" of "aten::add_".
std::string bare_name(const std::string& name) {
  std::string bare = name.substr(name.rfind(':') + 1);
  bare.erase(bare.find_last_not_of('_') + 1);
  return bare.erase(0, bare.find_first_not_of('_'));
}

}  // namespace

std::string classify_operator(const std::string& name, const std::string& module) {
  const std::string lower = lower_case(name);
  const std::string bare = bare_name(lower);
  const std::string path = lower_case(module);
  const bool multiplies_activations = bare == "bmm" || bare == "baddbmm" || bare == "softmax";
  if (multiplies_activations && has_part(path, "attn attention")) return "attention";
  if (bare.starts_with("upsample")) return "other";  // "bilinear" is no product
  for (const Kind& kind : kinds) {
    const bool is_named = !bare.empty() && std::ranges::count(split(kind.names, ' '), bare) > 0;
    if (!is_named && !has_part(lower, kind.parts)) continue;
    const bool routes = kind.key == std::string_view("embedding") && has_part(path, "expert moe");
    return routes ? "scatter" : kind.key;
  }
  return "other";
}

std::vector<HotPath> find_hot_paths(const std::map<std::string, double>& seconds_by_kind) {
  double total_s = 0;
  for (const auto& [key, seconds] : seconds_by_kind) total_s += seconds;
  std::vector<HotPath> paths;
  for (const auto& [key, seconds] : seconds_by_kind) {
    if (seconds <= 0) continue;
    HotPath& path = paths.emplace_back(HotPath{key, key, "", seconds, seconds / total_s});
    if (const Kind* kind = std::ranges::find(kinds, key, &Kind::key); kind != std::end(kinds)) {
      path.title = kind->title;
      path.advice = kind->advice;
    }
  }
  std::ranges::stable_sort(paths, std::greater(), &HotPath::seconds);
  return paths;
}

}  // namespace shardprof
