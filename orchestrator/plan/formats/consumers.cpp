#include "orchestrator/plan/formats/consumers.hpp"

#include <algorithm>
#include <fmt/format.h>
#include <set>

#include "common/text.hpp"
#include "orchestrator/base/units.hpp"

namespace shardprof {
namespace {

constexpr std::size_t pipeedge_layers_per_block = 4;

/// "model.layers.3" for "model.layers.3.mlp"; empty if no part of the name is a number.
std::string list_member_in(const std::string& name) {
  std::vector<std::string> parts = split(name, '.');
  const auto number = std::ranges::find_if(parts, [](const std::string& part) {
    return !part.empty() && part.find_first_not_of("0123456789") == std::string::npos;
  });
  if (number == parts.end()) return "";
  parts.erase(number + 1, parts.end());
  return join(parts, ".");
}

/// Takes the members of module lists for blocks. A member that no layer is named after began in
/// the layer before, as the first does where it shares a layer with the embeddings.
std::vector<Structure> structure_by_names(const std::vector<std::string>& names) {
  std::vector<Structure> layers;
  std::string current;
  for (const std::string& name : names) {
    const std::string member = list_member_in(name);
    const bool is_new = !member.empty() && member != current;
    const bool began_before = is_new && current.empty() && name != member && !layers.empty() &&
                              std::ranges::count(names, member) == 0;
    if (began_before) layers.back().blocks = 1;
    layers.push_back({.module = name,
                      .blocks = is_new && !began_before ? 1 : 0,
                      .mid_block = !member.empty() && (!is_new || began_before)});
    if (is_new) current = member;
  }
  return layers;
}

int count_blocks(std::span<const Structure> layers) {
  int blocks = 0;
  for (const Structure& layer : layers) blocks += layer.blocks;
  return blocks;
}

void guess_structure(Scenario& scenario, const std::string& format,
                     std::vector<std::string>& warnings) {
  const std::string lack = "the profile does not record the model's modules";
  const bool has_names = std::ranges::count(scenario.names, "") == 0;
  if (format == "device-map" || (format == "split-spec" && !has_names)) {
    throw Error(
        lack + ", which " + format +
        " names; profile the whole model, or the folder that `shardprof split` makes of it");
  }
  std::vector<Structure>& layers = scenario.structure;
  layers = structure_by_names(scenario.names);
  if (format == "split-spec") {
    warnings.push_back(lack + ", so each layer's name is taken for that of its first module");
    return;
  }
  std::string guess = "blocks are counted by the layers' names";
  if (count_blocks(layers) == 0) {
    const bool fourfold =
        scenario.has_bare_layers && layers.size() % pipeedge_layers_per_block == 0;
    guess = fourfold ? "four layers are taken for a block, as in PipeEdge"
                     : "each layer is taken for a block";
    for (std::size_t i = 0; i < layers.size(); ++i) {
      layers[i].mid_block = fourfold && i % pipeedge_layers_per_block != 0;
      layers[i].blocks = layers[i].mid_block ? 0 : 1;
    }
  }
  warnings.push_back(lack + ", so " + guess + "; check that it has " +
                     std::to_string(count_blocks(layers)));
}

void refuse_several_lists(const std::vector<Structure>& layers, const std::string& format) {
  std::set<std::string> lists;
  for (const Structure& layer : layers) {
    const std::size_t dot = layer.module.rfind('.');
    const bool is_member = dot != std::string::npos && parse_integer(layer.module.substr(dot + 1));
    if (layer.blocks > 0 && is_member) lists.insert(layer.module.substr(0, dot));
  }
  if (lists.size() < 2) return;
  throw Error((counts_blocks(format) ? server_name(format) : format) +
              " divides one list of blocks, but the profile has " + join(lists, ", ") +
              "; profile only the list to divide, as SOURCE#MODULE, or choose another format");
}

/// A server divides the language model's blocks, and keeps the tower before them in its first
/// stage.
void count_only_last_list(std::vector<Structure>& layers) {
  std::string last;
  for (Structure& layer : layers | std::views::reverse) {
    if (layer.blocks == 0) continue;
    const std::string list = layer.module.substr(0, layer.module.rfind('.'));
    if (last.empty()) last = list;
    if (list != last) layer.blocks = 0;
  }
}

bool can_start_stage(const Structure& layer, int blocks_before, const std::string& format) {
  if (lays_out_blocks(format)) return !layer.mid_block && layer.blocks > 0;
  // They keep the embeddings with the first block, and the head with the last.
  if (counts_blocks(format)) return !layer.mid_block && layer.blocks > 0 && blocks_before > 0;
  // Accelerate moves tensors only on entering a module, so a residual cannot cross devices.
  return !layer.module.empty() && (format == "split-spec" || !layer.mid_block);
}

/// Whatever follows the last block is one head to the consumer.
void add_cut_before_head(const std::vector<Structure>& layers, std::vector<int>& ends) {
  std::size_t end = layers.size();
  while (layers[end - 1].blocks == 0 && !layers[end - 1].mid_block) --end;
  if (end < layers.size()) ends.push_back(static_cast<int>(end));
}

/// Pipelining gives the model's inputs to the first stage alone, and sends only contiguous tensors.
void keep_cuts_that_pipelining_runs(Scenario& scenario, std::vector<std::string>& warnings) {
  std::vector<int>& ends = scenario.problem.ends;
  const auto fails = [&](int end) {
    return scenario.structure[end].takes_model_input || scenario.structure[end].takes_strided;
  };
  const auto failing = std::ranges::count_if(ends, fails);
  if (failing == 0) return;
  std::erase_if(ends, fails);
  warnings.push_back(fmt::format(
      "a split_spec cannot cut at {} of {} places, where a later stage would need an input of the "
      "model or a tensor that is not contiguous; stages made of the layer files can, as in "
      "examples/pipelining_rank.py",
      failing, failing + std::ssize(ends)));
}

/// `left` is what remains of `from`: the same points, at no cost.
void move_curves(const Curves& from, Curves& to, Curves& left) {
  for (auto& [workload, cost] : to.points) {
    const PassCost moved = from.at(workload);
    cost.time_s += moved.time_s;
    cost.queued.reset();
    cost.peak_bytes = std::max(cost.peak_bytes, moved.peak_bytes);
    left.points.emplace_back(workload, PassCost{});
  }
  to.state_bytes += from.state_bytes;
  if (from.state_window > 0) to.state_window = tokens_kept(from.state_window, to.state_window);
  if (from.kv_bytes_per_token == 0) return;
  to.kv_window = to.kv_bytes_per_token == 0 || to.kv_window == from.kv_window ? from.kv_window : 0;
  to.kv_bytes_per_token += from.kv_bytes_per_token;
}

/// From now on the layers in `moved` run where `holder` does.
void move_layers(Scenario& scenario, const LayerRange& moved, int holder) {
  for (int layer = moved.first; layer <= moved.last; ++layer) {
    std::ranges::move(std::exchange(scenario.structure[layer - 1].holds, {}),
                      std::back_inserter(scenario.structure[holder - 1].holds));
    for (HostType& type : scenario.problem.types) {
      const LayerCost from = std::exchange(type.capacity.layers[layer - 1], {.noise_s = 0});
      LayerCost& to = type.capacity.layers[holder - 1];
      DistinctWeights weights;
      weights.add(to.weights_bytes, to.shared_weights);
      weights.add(from.weights_bytes, from.shared_weights);
      to.weights_bytes = weights.bytes();
      to.shared_weights.insert(from.shared_weights.begin(), from.shared_weights.end());
      type.capacity.ranges.clear();
      to.time_s += from.time_s;
      to.queued.reset();
      if (to.noise_s) *to.noise_s += from.noise_s.value_or(0);
      to.peak_bytes = std::max(to.peak_bytes, from.peak_bytes + from.input_bytes);
      to.overhead_bytes = std::max(to.overhead_bytes, from.overhead_bytes);
      if (!from.curves.points.empty())
        move_curves(from.curves, to.curves, type.capacity.layers[layer - 1].curves);
    }
  }
}

/// Accelerate keeps a tied weight on one device, so all that uses it must run there.
void gather_tied_weights(Scenario& scenario, std::vector<std::string>& warnings) {
  std::map<std::string, int> holders;  // the first layer, by weight
  const std::vector<int> cuts = scenario.problem.cuts();
  for (std::size_t i = 1; i < cuts.size(); ++i) {
    const LayerRange part{cuts[i - 1] + 1, cuts[i]};
    std::set<std::string> names;
    for (int layer = part.first; layer <= part.last; ++layer) {
      for (const auto& [name, bytes] :
           scenario.problem.types[0].capacity.layers[layer - 1].shared_weights) {
        // Tensors that tracing made of constants are no weights to the model's own code.
        if (!name.starts_with(made_up_prefix)) names.insert(name);
      }
    }
    std::optional<int> holder;
    for (const std::string& name : names) {
      const auto known = holders.find(name);
      if (known == holders.end()) continue;
      if (holder.value_or(known->second) != known->second) {
        warnings.push_back("the tied weight " + name +
                           " may be needed on two devices, but accelerate keeps it on one; untie "
                           "it before dispatching");
      }
      holder = holder.value_or(known->second);
    }
    for (const std::string& name : names) holders.emplace(name, holder.value_or(part.first));
    if (!holder) continue;
    move_layers(scenario, part, *holder);
  }
}

void refuse_tied_weights(const Scenario& scenario) {
  if (scenario.problem.usable_hosts() < 2) return;
  for (const auto& [range, row] : scenario.profiles[0].layer_rows) {
    if (!row.training || row.training->shared_gradients.empty()) continue;
    throw Error("torchtitan refuses a pipeline for a model with tied weights, such as " +
                row.training->shared_gradients.begin()->first +
                "; untie them and profile again, or choose another format");
  }
}

/// The weights that no pass reads, such as a vision tower's, are where the consumer has them.
void place_unused_weights(Scenario& scenario, const std::string& format) {
  const bool runs_our_layers = format == "layers" || format == "balance" || format == "deepspeed";
  for (HostType& type : scenario.problem.types) {
    std::vector<LayerCost>& layers = type.capacity.layers;
    const std::uint64_t first_bytes = layers.front().unused_bytes;
    for (LayerCost& layer : layers) {
      if (runs_our_layers)
        layer.weights_bytes -= std::min(layer.weights_bytes, std::exchange(layer.unused_bytes, 0));
      // SGLang builds a tower on every rank, and vLLM only on the first.
      if (format != "sglang" || first_bytes == 0) continue;
      layer.shared_weights["(unused)"] = first_bytes;
      if (&layer != &layers.front()) layer.weights_bytes += first_bytes;
    }
  }
}

}  // namespace

// Later blocks may read the keys and values of earlier ones, as in Gemma 3n. If a cut parted them,
// llama.cpp would send that cache for every token.
bool parts_shared_cache(const Scenario& scenario, int end) {
  const std::vector<Structure>& layers = scenario.structure;
  const auto reads_across = [&](const Structure& later) {
    return later.cache_of.value_or(end + 1) <= end;
  };
  return std::ssize(layers) > end && std::any_of(layers.begin() + end, layers.end(), reads_across);
}

std::vector<int> ends_that_keep_caches(const Scenario& scenario) {
  const std::vector<int> cuts = scenario.problem.cuts();
  std::vector<int> ends(cuts.begin() + 1, cuts.end());
  if (std::ranges::none_of(scenario.structure,
                           [](const auto& one) { return one.cache_of.has_value(); }))
    return ends;
  std::erase_if(ends, [&](int end) { return parts_shared_cache(scenario, end); });
  return ends;
}

int blocks_in(const Scenario& scenario, const LayerRange& layers) {
  return count_blocks(std::span(scenario.structure).subspan(layers.first - 1, layers.size()));
}

bool restricts_cuts(const std::string& format) {
  return counts_blocks(format) || lays_out_blocks(format) || format == "split-spec" ||
         format == "device-map";
}

void restrict_cuts(Scenario& scenario, const std::string& format,
                   std::vector<std::string>& warnings) {
  scenario.consumer = format;
  place_unused_weights(scenario, format);
  if (!restricts_cuts(format)) return;
  if (format == "torchtitan") refuse_tied_weights(scenario);
  if (scenario.structure.empty()) guess_structure(scenario, format, warnings);
  if (counts_blocks(format) && scenario.profiles.at(0).settings.images)
    count_only_last_list(scenario.structure);
  const std::vector<Structure>& layers = scenario.structure;
  const bool needs_blocks = counts_blocks(format) || lays_out_blocks(format);
  if (needs_blocks && count_blocks(layers) == 0) {
    throw Error(format +
                " counts blocks, but the model has none that repeat; choose another format");
  }
  if (needs_blocks) refuse_several_lists(layers, format);
  std::vector<int>& ends = scenario.problem.ends;
  int blocks = 0;
  for (std::size_t end = 1; end < layers.size(); ++end) {
    blocks += layers[end - 1].blocks;
    if (can_start_stage(layers[end], blocks, format)) ends.push_back(static_cast<int>(end));
  }
  if (lays_out_blocks(format)) add_cut_before_head(layers, ends);
  if (format == "split-spec") keep_cuts_that_pipelining_runs(scenario, warnings);
  if (ends.empty() && layers.size() > 1) {
    warnings.push_back("no layer starts where " + format + " can cut, so there is one stage");
  }
  ends.push_back(static_cast<int>(layers.size()));
  // Pipelining sends the keys and values on with the hidden state, and the profile counts them.
  if (format != "split-spec") ends = ends_that_keep_caches(scenario);
  if (format == "device-map") gather_tied_weights(scenario, warnings);
}

}  // namespace shardprof
