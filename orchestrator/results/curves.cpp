#include "orchestrator/results/curves.hpp"

#include <boost/container/small_vector.hpp>
#include <cmath>
#include <ranges>
#include <set>
#include <span>

#include "orchestrator/results/corrections.hpp"
#include "orchestrator/results/sums.hpp"

namespace shardprof {
namespace {

using Point = std::pair<double, double>;

double slope(const Point& a, const Point& b) { return (b.second - a.second) / (b.first - a.first); }

/// The points are in the order of their x.
template <typename Points>
double interpolate(const Points& line, double x, double bend = 0) {
  const auto above = std::ranges::find_if(line, [&](const Point& one) { return one.first >= x; });
  if (above == line.begin()) return above->second;
  if (above != line.end()) {
    const Point below = *std::prev(above);
    const double straight = below.second + slope(below, *above) * (x - below.first);
    const double bent = straight - bend * (x - below.first) * (above->first - x);
    return std::max(bent, std::min(below.second, above->second));
  }
  const Point last = *line.rbegin();
  if (line.size() == 1) return last.second;
  // Two points that are close would give a slope that is mostly noise.
  const auto beyond_half =
      std::ranges::find_if(line, [&](const Point& one) { return one.first > last.first / 2; });
  const Point far = beyond_half == line.begin() ? *beyond_half : *std::prev(beyond_half);
  return last.second +
         (x - last.first) * (std::max(slope(far, last), 0.0) + bend * (x - far.first));
}

}  // namespace

double along(const Line& line, double x, double bend) { return interpolate(line, x, bend); }

namespace {

using Figure = double (*)(const PassCost&);

/// How many tokens of the cache a decode takes the time to read.
double attended_tokens(const Curves& curves, const Workload& decode, int span = 1) {
  if (curves.kv_bytes_per_token == 0) return 0;
  const bool divides = curves.divides_cache && decode.batch == 1;
  if (!curves.reads_whole_steps && !divides)
    return static_cast<double>(tokens_kept(decode.context, curves.kv_window));
  const std::int64_t samples = std::min(span, 64);
  std::int64_t total = 0;
  for (std::int64_t i = 0; i < samples; ++i) {
    const std::int64_t offset = (2 * i + 1) * span / (2 * samples) - span / 2;
    const std::int64_t context = std::max<std::int64_t>(decode.context + offset, 1);
    const std::int64_t held = curves.tokens_held(context);
    // The threads divide a cache of two steps or more, and the first one's share is always full.
    total += curves.reads_whole_steps || held > llama_cache_step
                 ? held
                 : tokens_kept(context, curves.kv_window);
  }
  return static_cast<double>(total) / static_cast<double>(samples);
}

/// A search asks for millions of these, so the usual number of points needs no allocation.
template <typename T>
using Few = boost::container::small_vector<T, 24>;

double decode_at(const Curves& curves, const Workload& workload, Figure figure, int span = 1) {
  Few<std::array<double, 3>> measured;  // Each has its batch, its attended tokens and its figure.
  for (const auto& [at, cost] : curves.points) {
    if (at.kind == Workload::Kind::decode)
      measured.push_back(
          {static_cast<double>(at.batch), attended_tokens(curves, at), figure(cost)});
  }
  std::ranges::sort(measured);
  struct Batch {
    double size = 0;
    std::size_t first = 0;  // Its line is so many of the points from this one on.
    std::size_t count = 0;
    int measured = 0;
  };
  Few<Batch> batches;
  Few<Point> points;
  int alike = 0;  // Points that attend to as many tokens are averaged.
  for (const auto& [batch, tokens, value] : measured) {
    if (batches.empty() || batches.back().size != batch) batches.push_back({batch, points.size()});
    if (batches.back().measured++ == 0 || points.back().first != tokens) {
      points.emplace_back(tokens, 0);
      ++batches.back().count;
      alike = 0;
    }
    points.back().second += (value - points.back().second) / ++alike;
  }
  const bool are_all_single = batches.size() == measured.size();
  const auto line_at = [&](double tokens) {
    Few<Point> line;
    for (const Batch& batch : batches) {
      if (are_all_single || batch.measured > 1)
        line.emplace_back(batch.size,
                          interpolate(std::span(&points[batch.first], batch.count), tokens));
    }
    return line;
  };
  const Few<Point> between = line_at(attended_tokens(curves, workload, span));
  Few<Point> line = between;
  for (const Batch& batch : batches) {
    if (are_all_single || batch.measured > 1) continue;
    const auto [tokens, value] = points[batch.first];
    const double change =
        interpolate(between, batch.size) - interpolate(line_at(tokens), batch.size);
    line.emplace_back(batch.size, std::max(value + change, 0.0));
  }
  std::ranges::sort(line);
  return interpolate(line, static_cast<double>(workload.batch));
}

/// The factor of x squared in the last three points that are far enough apart to show it.
double bend_of(const Line& line) {
  constexpr double most_share = 0.75;
  const auto before = [&](Line::const_iterator point) {
    const auto above = line.upper_bound(most_share * point->first);
    return above == line.begin() ? above : std::prev(above);
  };
  const auto c = std::prev(line.end());
  const auto b = before(c);
  const auto a = before(b);
  return a == b ? 0 : (slope(*b, *c) - slope(*a, *b)) / (c->first - a->first);
}

/// Twice the pairs of tokens that attention works on, less their number squared.
double padding_of(const Curves& curves, double tokens) {
  const auto tile = static_cast<double>(curves.prompt_tile);
  const double whole = std::ceil(tokens / tile) * tile;
  return whole * (whole + tile) - tokens * tokens;
}

double prefill_at(const Curves& curves, const Workload& workload, Figure figure) {
  Line line{{1, decode_at(curves, Workload::decode(1, 1), figure)}};
  for (const auto& [at, cost] : curves.points) {
    if (at.kind == Workload::Kind::prefill) line[static_cast<double>(at.tokens)] = figure(cost);
  }
  const auto tokens = static_cast<double>(workload.tokens);
  if (line.size() < 3 || curves.kv_bytes_per_token == 0) return along(line, tokens);
  if (curves.prompt_tile == 0) return along(line, tokens, std::max(bend_of(line), 0.0));
  // Another kernel takes a prompt that is shorter than a tile.
  if (workload.tokens < curves.prompt_tile) return along(line, tokens);
  const auto first_tiled = line.lower_bound(static_cast<double>(curves.prompt_tile));
  if (std::distance(first_tiled, line.end()) >= 3) line.erase(line.begin(), first_tiled);
  Line padding;
  for (const auto& [x, y] : line) padding[x] = padding_of(curves, x);
  // Padding that hides the bend would magnify the noise in it.
  const double bend = std::max(bend_of(line), 0.0) / (1 + std::max(bend_of(padding), 0.0));
  const double least = std::ranges::min(line | std::views::values);
  for (auto& [x, y] : line) y -= bend * padding[x];
  return std::max(along(line, tokens, bend) + bend * padding_of(curves, tokens), least);
}

/// Of a row or a point.
template <typename Measured>
PassCost pass_cost_of(const Measured& one, std::uint64_t peak_bytes) {
  PassCost cost{.time_s = one.compute_s.value_or(one.time_s),
                .copy_in_s = one.copy_in_s.value_or(0),
                .copy_out_s = one.copy_out_s.value_or(0),
                .peak_bytes = static_cast<double>(peak_bytes)};
  if (one.launch_s && one.device_s) cost.queued = {*one.launch_s, *one.device_s};
  return cost;
}

}  // namespace

Curves Curves::of(const Row& row, const Results& results) {
  Curves curves{{{results.workload(), pass_cost_of(row, row.memory.peak_bytes.value_or(0))}},
                row.kv_bytes_per_token.value_or(0),
                row.kv_window.value_or(0),
                row.state_bytes};
  curves.points.reserve(row.points.size() + 1);
  for (const WorkloadPoint& point : row.points) {
    if (!point.without_flash)
      curves.points.emplace_back(point.workload(), pass_cost_of(point, point.peak_bytes));
  }
  for (auto& [workload, cost] : curves.points) cost.copy_in_s += row.entry_s.value_or(0);
  curves.keeps_prompt = results.settings.runtime.text() == eager_name;
  curves.state_window = row.state_window;
  if (!results.under_llama_cpp()) return curves;
  const LlamaSettings settings = results.llama_settings();
  curves.micro_batch = settings.micro_batch;
  // Only a CPU's flash attention passes over the places that are empty.
  curves.reads_whole_steps = results.is_accelerated() || settings.flash_attention == "off";
  const bool has_floats = settings.cache_type_k == settings.cache_type_v &&
                          (settings.cache_type_k == "f16" || settings.cache_type_k == "f32");
  if (!curves.reads_whole_steps && has_floats) {
    curves.prompt_tile = llama_attention_tile;
    curves.divides_cache = results.settings.threads.value_or(1) > 1;
  }
  for (const auto& [context, bytes, without_flash] : row.compute_buffers) {
    if (!without_flash)
      curves.buffer_bytes[static_cast<double>(context)] = static_cast<double>(bytes);
  }
  return curves;
}

Curves Curves::of_experts(const Row& row, const Results& results) {
  Curves curves{{{results.workload(), {row.experts_s.value_or(0)}}}};
  for (const WorkloadPoint& point : row.points) {
    if (!point.without_flash)
      curves.points.emplace_back(point.workload(), PassCost{point.experts_s.value_or(0)});
  }
  return curves;
}

Curves Curves::rising_with_batch() const {
  Curves rising = *this;
  for (auto& [workload, cost] : rising.points) {
    if (workload.kind != Workload::Kind::decode) continue;
    for (const auto& [larger, unused] : points) {
      if (larger.batch <= workload.batch) continue;
      PassCost other = at(Workload::decode(larger.batch, workload.context));
      other.peak_bytes = cost.peak_bytes;
      if (other.time_s < cost.time_s) cost = other;
    }
  }
  return rising;
}

std::int64_t longest_measured_context(const Results& results, std::int64_t batch) {
  std::map<std::int64_t, std::set<std::int64_t>> contexts;  // by batch
  for (const Workload& workload : results.workloads()) {
    if (workload.kind == Workload::Kind::decode) contexts[workload.batch].insert(workload.context);
  }
  const auto above = std::find_if(contexts.lower_bound(batch), contexts.end(),
                                  [](const auto& entry) { return entry.second.size() > 1; });
  return *(above == contexts.end() ? *contexts.rbegin() : *above).second.rbegin();
}

PassCost Curves::at(const Workload& workload, int span) const {
  const auto estimate = [&](Figure figure) {
    return workload.kind == Workload::Kind::prefill ? prefill_at(*this, workload, figure)
                                                    : decode_at(*this, workload, figure, span);
  };
  PassCost cost{.time_s = estimate([](const PassCost& one) { return one.time_s; }),
                .peak_bytes = buffer_bytes.empty()
                                  ? estimate([](const PassCost& one) { return one.peak_bytes; })
                                  : along(buffer_bytes,
                                          static_cast<double>(in_whole_steps(workload.context)))};
  if (points.front().second.copy_in_s + points.front().second.copy_out_s == 0) return cost;
  cost.copy_in_s = estimate([](const PassCost& one) { return one.copy_in_s; });
  cost.copy_out_s = estimate([](const PassCost& one) { return one.copy_out_s; });
  if (std::ranges::all_of(points,
                          [](const auto& point) { return point.second.queued.has_value(); })) {
    cost.queued = {estimate([](const PassCost& one) { return one.queued->launch_s; }),
                   estimate([](const PassCost& one) { return one.queued->device_s; })};
  }
  return cost;
}

std::int64_t Curves::tokens_held(std::int64_t context) const {
  const std::int64_t kept = tokens_kept(context, kv_window > 0 ? kv_window + micro_batch : 0);
  return micro_batch > 0 ? in_whole_steps(kept) : kept;
}

double Curves::cache_bytes(std::int64_t users, std::int64_t context, std::int64_t prompt) const {
  const std::int64_t tokens = std::max(tokens_held(context), keeps_prompt ? prompt : 0);
  const double windows = state_window > 0 && prompt > state_window
                             ? static_cast<double>(prompt) / static_cast<double>(state_window)
                             : 1;
  return static_cast<double>(users) *
         (static_cast<double>(kv_bytes_per_token) * static_cast<double>(tokens) +
          static_cast<double>(state_bytes) * windows);
}

ModelCurves::ModelCurves(const Results& results) {
  for (const auto& [range, row] : results.layer_rows) layers_.push_back(Curves::of(row, results));
}

double ModelCurves::time_s(const Workload& workload, int span) const {
  StageTime time;
  for (const Curves& layer : layers_) {
    const PassCost cost = layer.at(workload, span);
    time.add(cost.time_s, cost.queued);
  }
  return time.seconds();
}

double ModelCurves::answer_s(const Generation& generation) const {
  return time_s(Workload::prefill(generation.prompt)) +
         (generation.gen - 1) *
             time_s(Workload::decode(1, generation.typical_context()), generation.gen);
}

double ModelCurves::peak_bytes(const Workload& workload) const {
  double peak = 0;
  for (const Curves& layer : layers_) peak = std::max(peak, layer.at(workload).peak_bytes);
  return peak;
}

double ModelCurves::cache_bytes(std::int64_t users, std::int64_t context) const {
  double bytes = 0;
  for (const Curves& layer : layers_) bytes += layer.cache_bytes(users, context);
  return bytes;
}

double ModelCurves::error_without(const Workload& workload) const {
  ModelCurves others = *this;
  for (Curves& layer : others.layers_) {
    const auto is_it = [&](const auto& point) { return point.first == workload; };
    const auto is_other_decode = [&](const auto& point) {
      return point.first.kind == Workload::Kind::decode && !is_it(point);
    };
    if (std::ranges::any_of(layer.points, is_other_decode)) std::erase_if(layer.points, is_it);
  }
  const double measured_s = time_s(workload);
  return measured_s > 0 ? others.time_s(workload) / measured_s - 1 : 0;
}

Results with_attention(Results results, bool flash_attention) {
  if (!results.has_both_attentions()) return results;
  results.settings.flash_attention.set(flash_attention ? "on" : "off");
  const auto keep_those_of_it = [&](auto& list) {
    std::erase_if(list, [&](const auto& one) { return one.without_flash == flash_attention; });
    for (auto& one : list) one.without_flash = false;
  };
  for (Rows* rows : {&results.layer_rows, &results.range_rows}) {
    for (auto& [range, row] : *rows) {
      keep_those_of_it(row.points);
      keep_those_of_it(row.compute_buffers);
      const auto main = std::ranges::find(row.points, results.workload(), &WorkloadPoint::workload);
      if (main == row.points.end()) continue;
      row.time_s = main->time_s;
      row.experts_s = main->experts_s;
      row.samples = main->samples;
      row.memory.peak_bytes = main->peak_bytes;
      row.points.erase(main);
    }
  }
  return results;
}

Results with_quicker_attention(Results results) {
  if (!results.has_both_attentions()) return results;
  const auto answer_s = [&](bool flash_attention) {
    return ModelCurves(as_in_stages(with_attention(results, flash_attention)))
        .answer_s(results.generation.value());
  };
  const bool is_finished = std::ranges::all_of(
      results.layer_rows, [](const auto& entry) { return entry.second.complete; });
  const bool flash_attention = !is_finished || answer_s(true) <= answer_s(false);
  return with_attention(std::move(results), flash_attention);
}

}  // namespace shardprof
