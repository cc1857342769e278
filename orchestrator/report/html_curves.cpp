#include "orchestrator/report/html_curves.hpp"

#include <array>
#include <bit>
#include <fmt/format.h>

#include "orchestrator/report/generation_view.hpp"

namespace shardprof::html {
namespace {

std::string tokens_text(double tokens) { return fmt::format("{:.0f}", tokens); }

using Curve = std::function<double(int tokens)>;

std::vector<Point> sampled(const Curve& curve, int longest) {
  constexpr int steps = 32;
  std::vector<Point> points;
  for (int step = 0; step <= steps; ++step) {
    const int tokens = std::max(static_cast<int>(std::int64_t{longest} * step / steps), 2);
    points.push_back({static_cast<double>(tokens), curve(tokens)});
  }
  return points;
}

Plot tokens_plot(const std::string& title, int longest, double highest,
                 std::string (*format)(double)) {
  constexpr double room_above = 1.05;
  return {title,
          {0, static_cast<double>(longest), tokens_text, true},
          {0, room_above * highest, format},
          190};
}

void add_measured(Plot& plot, const Results& results, const ModelCurves& model, const char* look,
                  const std::function<bool(const Workload&)>& is_shown) {
  for (const Workload& workload : results.workloads()) {
    if (!is_shown(workload)) continue;
    const double seconds = model.time_s(workload);
    plot.dot({static_cast<double>(workload.context), seconds}, look,
             to_string(workload) + ": " + format_seconds(seconds));
  }
}

Markup times_section(const Results& results, const ModelCurves& model) {
  const Generation& generation = results.generation.value();
  std::vector<std::int64_t> batches;
  for (const Workload& workload : results.workloads()) {
    if (std::ranges::count(batches, workload.batch) == 0) batches.push_back(workload.batch);
  }
  std::ranges::sort(batches);
  std::erase_if(batches, [largest = batches.back()](std::int64_t batch) {
    return batch != largest && !std::has_single_bit(static_cast<std::uint64_t>(batch));
  });
  constexpr std::array looks{"first", "second", "third", "fourth"};
  if (batches.size() > looks.size())
    batches.erase(batches.begin() + 1, batches.end() - (looks.size() - 1));
  double highest = 0;
  std::vector<std::vector<Point>> lines;
  for (const std::int64_t batch : batches) {
    lines.push_back(
        sampled([&](int tokens) { return model.time_s(Workload::decode(batch, tokens)); },
                generation.context));
    highest = std::max(highest, std::ranges::max(lines.back(), {}, &Point::y).y);
  }
  Plot decode =
      tokens_plot("Time per token against context", generation.context, highest, format_seconds);
  std::vector<std::string> names;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    decode.line(lines[i], looks.at(i));
    add_measured(decode, results, model, looks.at(i), [&](const Workload& one) {
      return one.kind == Workload::Kind::decode && one.batch == batches[i];
    });
    names.push_back("a batch of " + counted(batches[i], "user"));
  }
  std::vector<std::pair<const char*, const char*>> entries;
  entries.reserve(names.size());
  for (std::size_t i = 0; i < names.size(); ++i)
    entries.emplace_back(looks.at(i), names[i].c_str());

  const Curve prefill_s = [&](int tokens) { return model.time_s(Workload::prefill(tokens)); };
  Plot prefill = tokens_plot("Prefill against prompt", generation.prompt,
                             prefill_s(generation.prompt), format_seconds);
  prefill.line(sampled(prefill_s, generation.prompt), "first");
  add_measured(prefill, results, model, "first",
               [](const Workload& one) { return one.kind == Workload::Kind::prefill; });
  return section(
      "Time against context", "All layers on the profiled device. The dots were measured.",
      element("h3", "Decode, by the tokens in each user's cache") + legend(entries) + decode.svg() +
          element("h3", "Prefill, by the tokens in the prompt") + prefill.svg());
}

/// The limit is drawn if it would not flatten the curve, and is always in the heading.
Markup memory_plot(const std::string& name, const Curve& bytes, std::optional<double> limit,
                   int longest) {
  constexpr double flattening = 10;
  const std::vector<Point> points = sampled(bytes, longest);
  const bool draws_limit = limit && *limit < flattening * points.back().y;
  Plot plot = tokens_plot("Memory of " + name, longest,
                          std::max(points.back().y, draws_limit ? *limit : 0), format_bytes);
  plot.line(points, "first");
  if (draws_limit) plot.line({{0, *limit}, {static_cast<double>(longest), *limit}}, "guide");
  return element("h3",
                 fmt::format("{}: {} at a context of {}{}", name, format_bytes(points.back().y),
                             longest, limit ? ", with a limit of " + format_bytes(*limit) : "")) +
         plot.svg();
}

Markup memories_section(const Results& results, const DrawnPlan& plan) {
  Generation generation = plan.tokens ? plan.tokens->generation : results.generation.value();
  generation.users /= plan.replicas;
  const auto longest = static_cast<int>(
      std::clamp<std::int64_t>(results.generation->positions, generation.context, limits::tokens));
  Markup plots;
  for (const DrawnStage& stage : plan.stages) {
    const Curve bytes = [&](int context) {
      double total = stage.memory_bytes - stage.cache_bytes;
      for (int layer = stage.layers.first; layer <= stage.layers.last; ++layer) {
        total +=
            Curves::of(*results.layer_row(layer), results).cache_bytes(generation.users, context);
      }
      return total;
    };
    plots += memory_plot(stage.host, bytes, stage.limit_bytes, longest);
  }
  if (plan.stages.empty()) {
    const Curve bytes = [&](int context) {
      return model_bytes(results, generation.users, context);
    };
    plots = memory_plot("all layers", bytes, host_bytes(results), longest);
  }
  return section("Memory against context",
                 "With the cache of " + counted(generation.users, "user") +
                     ". A dashed line is the host's limit.",
                 plots);
}

Markup latency_plot(const char* title, const DrawnTokens& tokens, double Latencies::* median,
                    double Latencies::* tail) {
  constexpr double room_beyond = 1.05;
  std::vector<Point> medians;
  std::vector<Point> tails;
  for (const auto& [rate, latencies] : tokens.curve) {
    medians.push_back({rate, latencies.*median});
    tails.push_back({rate, latencies.*tail});
  }
  const double highest = room_beyond * std::ranges::max(tails, {}, &Point::y).y;
  Plot plot(
      fmt::format("{} against requests a second", title),
      {0, room_beyond * tails.back().x, [](double rate) { return fmt::format("{:.3g}", rate); }},
      {0, highest, format_seconds}, 190);
  plot.line({{tokens.rate, 0}, {tokens.rate, highest}}, "guide");
  plot.line(medians, "first");
  plot.line(tails, "second");
  const Latencies& planned = tokens.curve.at(tokens.rate);
  return element("h3",
                 fmt::format("{}: {} at the median, and {} at the 99th percentile", title,
                             format_seconds(planned.*median), format_seconds(planned.*tail))) +
         plot.svg();
}

}  // namespace

Markup load_section(const DrawnPlan& plan) {
  if (!plan.has_arrivals()) return {};
  const DrawnTokens& tokens = *plan.tokens;
  return section(
      "Latency against rate",
      fmt::format(
          "By requests a second. The dashed line and the figures are at the plan's {}.{}",
          requests_text(tokens.rate),
          tokens.lacks_servers_times ? " The times are PyTorch's, and not a server's." : ""),
      legend({{"first", "median"}, {"second", "99th percentile"}}) +
          latency_plot("First token", tokens, &Latencies::ttft_p50_s, &Latencies::ttft_p99_s) +
          latency_plot("Per token", tokens, &Latencies::tpot_p50_s, &Latencies::tpot_p99_s));
}

Markup context_sections(const Results& results, const DrawnPlan& plan) {
  if (!results.generation || !missing_layers(results).empty()) return {};
  return (results.is_of_stand_in() ? Markup() : times_section(results, ModelCurves(results))) +
         memories_section(results, plan);
}

}  // namespace shardprof::html
