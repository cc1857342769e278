#include "worker/runtimes/llama_cpp/watch.hpp"

#include <charconv>
#include <chrono>
#include <sys/mman.h>
#include <unistd.h>
#include <unordered_map>

namespace shardprof::llama {
namespace {

using Clock = std::chrono::steady_clock;

/// This is Linux's MADV_POPULATE_WRITE, which the headers of an older C library lack.
constexpr int populate_write = 23;

/// While it is set, it stands in for the computing of each graph.
std::function<int(api::Scheduler*, api::Graph*)> computer;

void run_with(decltype(computer) compute, const Work& work) {
  computer = std::move(compute);
  try {
    work();
  } catch (...) {
    computer = nullptr;
    throw;
  }
  computer = nullptr;
}

std::vector<api::Tensor*> nodes_of(api::Graph* graph) {
  std::vector<api::Tensor*> nodes(api::ggml_graph_n_nodes(graph));
  for (int i = 0; i < std::ssize(nodes); ++i) nodes[i] = api::ggml_graph_node(graph, i);
  return nodes;
}

/// llama.cpp ends the name of most nodes with their block's index, as in "ffn_inp-12".
std::optional<int> block_in(std::string_view name) {
  const std::size_t dash = name.rfind('-');
  if (dash == std::string_view::npos) return std::nullopt;
  int block = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + dash + 1, end, block);
  return error == std::errc() && stop == end ? std::optional(block) : std::nullopt;
}

/// Returns the index of the last node of the embedding and of each block that has any, by layer.
/// A block that lacks its feed-forward part has no output by name, and ends with its last name.
std::map<int, int> ends_of_layers(const std::vector<api::Tensor*>& nodes, int layers) {
  std::map<int, int> ends;
  std::set<int> with_output;
  for (int i = 0; i < std::ssize(nodes); ++i) {
    const std::string_view name = api::ggml_get_name(nodes[i]);
    const std::optional<int> block = block_in(name);
    if (!block || *block + 2 >= layers || with_output.contains(*block)) continue;
    ends.emplace(0, i - 1);
    ends[*block + 1] = i;
    if (name.starts_with("l_out-")) with_output.insert(*block);
  }
  return ends;
}

class Stopwatch {
 public:
  explicit Stopwatch(const Stops& stops) : stops_(stops), layers_(stops.layers) {}

  int compute(api::Scheduler* scheduler, api::Graph* graph) {
    const Clock::time_point start = Clock::now();
    mark(nodes_of(graph));
    last_ += Clock::now() - start;
    api::ggml_backend_sched_set_eval_callback(scheduler, on_node, this);
    const int status = api::ggml_backend_sched_graph_compute_async(scheduler, graph);
    api::ggml_backend_sched_set_eval_callback(scheduler, nullptr, nullptr);
    return status;
  }

  Laps finish() {
    if (!has_blocks_) {
      throw Error(
          "llama.cpp's graph for this architecture does not name its blocks, so they cannot be "
          "timed apart");
    }
    lap({stops_.layers - 1});
    Laps laps;
    for (int index = 0; index < stops_.layers; ++index) {
      const double cost_s = cost_near(index);
      const auto& [others, experts, empty] = layers_[index];
      laps.experts_s.push_back(experts.without(cost_s));
      laps.seconds.push_back(
          laps.experts_s.back() +
          Tally{others.seconds + empty.seconds, others.stops + empty.stops}.without(cost_s));
    }
    return laps;
  }

 private:
  struct Tally {
    double seconds = 0;
    int stops = 0;

    double without(double cost_s) const { return std::max(seconds - stops * cost_s, 0.0); }
  };
  struct Tallies {
    Tally others;
    Tally experts;
    Tally empty;  // These laps have only the block's first node, which is next to nothing.
  };
  struct Mark {
    int layer = 0;
    Tally Tallies::* tally = &Tallies::others;
  };

  /// A stop on a server costs the more the deeper it lies, since each piece of a graph is sent with
  /// all that it depends on. So each layer goes by the median of the three nearest empty laps.
  double cost_near(int layer) const {
    std::multimap<int, double> by_distance;
    for (int other = 1; other < stops_.layers && layer > 0; ++other) {
      const Tally& empty = layers_[other].empty;
      if (empty.stops > 0)
        by_distance.emplace(std::abs(other - layer), empty.seconds / empty.stops);
    }
    std::vector<double> costs_s;
    for (const auto& [distance, seconds] : by_distance) {
      if (costs_s.size() < 3) costs_s.push_back(seconds);
    }
    std::ranges::sort(costs_s);
    return costs_s.empty() ? 0 : costs_s[(costs_s.size() - 1) / 2];
  }

  /// Only the products with the routed experts' weights, and what lies between them, run where
  /// those weights are. The router and any shared expert stay with the rest of the block.
  void mark(const std::vector<api::Tensor*>& nodes) {
    marks_.clear();
    int from = 0;
    for (const auto& [layer, end] : ends_of_layers(nodes, stops_.layers)) {
      has_blocks_ = true;
      if (stops_.measures_cost && layer > 0 && from < end)
        marks_.emplace(nodes[from], Mark{layer, &Tallies::empty});
      std::vector<int> products;
      for (int i = from; i <= end && stops_.around_experts.contains(layer); ++i) {
        if (std::string_view(api::ggml_op_desc(nodes[i])) == "MUL_MAT_ID") products.push_back(i);
      }
      if (!products.empty() && products.front() > 0) {
        marks_.emplace(nodes[products.front() - 1], Mark{layer});
        marks_.emplace(nodes[products.back()], Mark{layer, &Tallies::experts});
      }
      if (end >= from && stops_.after.contains(layer)) marks_.emplace(nodes[end], Mark{layer});
      from = std::max(from, end + 1);
    }
  }

  static bool on_node(api::Tensor* node, bool is_asking, void* watch) {
    auto& self = *static_cast<Stopwatch*>(watch);
    if (is_asking) return self.marks_.contains(node);
    if (float first = 0; self.stops_.waits && api::ggml_nbytes(node) >= sizeof first)
      api::ggml_backend_tensor_get(node, &first, 0, sizeof first);
    self.lap(self.marks_.at(node));
    return true;
  }

  void lap(const Mark& mark) {
    const Clock::time_point now = Clock::now();
    Tally& tally = layers_[mark.layer].*mark.tally;
    tally.seconds += std::chrono::duration<double>(now - std::exchange(last_, now)).count();
    ++tally.stops;
  }

  const Stops& stops_;
  std::vector<Tallies> layers_;
  std::unordered_map<const api::Tensor*, Mark> marks_;
  bool has_blocks_ = false;
  Clock::time_point last_ = Clock::now();
};

}  // namespace

Stops Stops::everywhere(int layers, bool waits) {
  Stops stops{.layers = layers, .waits = waits, .measures_cost = waits};
  for (int layer = 0; layer < layers; ++layer) stops.after.insert(layer);
  stops.around_experts = stops.after;
  return stops;
}

Laps time_with_stops(const Stops& stops, const Work& work) {
  Stopwatch watch(stops);
  run_with(std::bind_front(&Stopwatch::compute, &watch), work);
  return watch.finish();
}

double time_plainly(const Work& work) {
  const Clock::time_point start = Clock::now();
  work();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

void skip(const Work& work) {
  run_with([](api::Scheduler* /*scheduler*/, api::Graph* /*graph*/) { return 0; }, work);
}

void map_memory_of(const Work& work) {
  const auto page_bytes = static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  run_with(
      [&](api::Scheduler* /*scheduler*/, api::Graph* graph) {
        for (const api::Tensor* node : nodes_of(graph)) {
          auto* data = static_cast<char*>(api::ggml_get_data(node));
          const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(data) % page_bytes;
          // This changes no value, and refuses the weights that a node only views.
          ::madvise(data - offset, offset + api::ggml_nbytes(node), populate_write);
        }
        return 0;
      },
      work);
}

bool would_take_products(Device device, const Work& work) {
  bool would = false;
  run_with(
      [&](api::Scheduler* /*scheduler*/, api::Graph* graph) {
        would = would || std::ranges::any_of(nodes_of(graph), [&](const api::Tensor* node) {
                  return std::string_view(api::ggml_op_desc(node)).starts_with("MUL_MAT") &&
                         api::ggml_backend_dev_offload_op(device, node);
                });
        return 0;
      },
      work);
  return would;
}

/// libllama calls this in place of ggml's.
extern "C" int ggml_backend_sched_graph_compute_async(api::Scheduler* scheduler,
                                                      api::Graph* graph) {
  return computer ? computer(scheduler, graph)
                  : api::ggml_backend_sched_graph_compute_async(scheduler, graph);
}

}  // namespace shardprof::llama
