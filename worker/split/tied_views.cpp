#include "worker/split/tied_views.hpp"

#include <algorithm>
#include <map>

#include "common/tensors.hpp"

namespace shardprof {
namespace {

/// A weight, and the elements of its storage from the first that it reads to the last.
struct View {
  jit::Value* value = nullptr;
  at::Tensor tensor;
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.defined() && tensor.layout() == at::kStrided && tensor.has_storage() &&
         !tensor.is_quantized() && !tensor.is_nested() && !tensor.is_conj() && !tensor.is_neg() &&
         tensor.numel() > 0;
}

View view_of(jit::Value* value, const at::Tensor& tensor) {
  View view{value, tensor, tensor.storage_offset(), tensor.storage_offset() + 1};
  for (std::int64_t dim = 0; dim < tensor.dim(); ++dim) {
    view.end += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return view;
}

/// The weights that the graph uses and never changes, by storage, in the graph's order.
std::vector<std::vector<View>> views_by_storage(const Inlined& inlined, const Mutations& mutated) {
  std::vector<std::vector<View>> groups;
  std::map<std::pair<Identity, at::ScalarType>, std::size_t> index;
  for (jit::Node* node : inlined.graph->nodes()) {
    const auto found = inlined.attributes.find(node);
    if (found == inlined.attributes.end() || node->kind() != c10::prim::GetAttr) continue;
    const auto& [path, value] = found->second;
    if (!value.isTensor() || !is_plain_memory(value.toTensor()) || !node->hasUses() ||
        mutated.assigned.contains(path) || mutated.written.contains(contents_of(value))) {
      continue;
    }
    const auto [entry, is_new] =
        index.try_emplace({contents_of(value), value.toTensor().scalar_type()}, groups.size());
    if (is_new) groups.emplace_back();
    groups[entry->second].push_back(view_of(node->output(), value.toTensor()));
  }
  return groups;
}

/// One of the views if it covers the rest, so that it keeps its name; otherwise a new buffer.
View base_of(const std::vector<View>& views, std::int64_t end, jit::Module& module,
             Inlined& inlined) {
  const std::int64_t begin = views.front().begin;
  const auto covering = std::ranges::find_if(views, [&](const View& view) {
    return view.begin == begin && view.end == end && view.tensor.is_non_overlapping_and_dense();
  });
  if (covering != views.end()) return *covering;
  const at::Tensor all = views.front().tensor.detach().as_strided({end - begin}, {1}, begin);
  const std::string name = add_made_up_buffer(module, all);
  jit::Value* value = inlined.graph->insertGetAttr(inlined.graph->inputs().front(), name);
  inlined.attributes.emplace(value->node(), Attribute{name, all});
  return {value, all, begin, end};
}

/// Offsets are relative to the base, which a layer may hold at another place in another storage.
jit::Value* rebuild(const View& view, const View& base, jit::Graph& graph) {
  const auto strided = [&](jit::Value* source, const Shape& sizes, const Shape& strides) {
    return graph.insert(c10::aten::as_strided, {source, c10::IValue(sizes), c10::IValue(strides)});
  };
  jit::Value* source = base.value;
  if (view.begin > base.begin) {
    source = graph.insert(c10::aten::narrow, {strided(source, {base.end - base.begin}, {1}), 0,
                                              view.begin - base.begin, view.end - view.begin});
  }
  return strided(source, view.tensor.sizes().vec(), view.tensor.strides().vec());
}

}  // namespace

void rebuild_tied_views(jit::Module module, const Mutations& mutated, Inlined& inlined) {
  const jit::WithInsertPoint after_reads(inlined.prologue_end);
  for (std::vector<View>& views : views_by_storage(inlined, mutated)) {
    std::ranges::stable_sort(views, {}, &View::begin);
    for (auto next = views.begin(); next != views.end();) {
      std::vector<View> overlapping = {*next};
      std::int64_t end = next->end;
      for (++next; next != views.end() && next->begin < end; ++next) {
        overlapping.push_back(*next);
        end = std::max(end, next->end);
      }
      if (overlapping.size() == 1) continue;
      const View base = base_of(overlapping, end, module, inlined);
      for (const View& view : overlapping) {
        if (view.value == base.value) continue;
        view.value->replaceAllUsesWith(rebuild(view, base, *inlined.graph));
      }
    }
  }
}

}  // namespace shardprof
