#include "orchestrator/plan/workloads/step_view.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace shardprof {
namespace {

std::string time_if_any(double seconds) { return seconds > 0 ? format_seconds(seconds) : ""; }

}  // namespace

std::string training_stages_tables(const Scenario& scenario, const Stages& stages,
                                   const PipelineCost& cost, const Style& style) {
  Table times({{"stage", Look::number},
               {"host"},
               {"layers", Look::number},
               {"first", Look::text, Table::unless_empty},
               {"last", Look::text, Table::unless_empty},
               {"forward", Look::number},
               {"backward", Look::number},
               {"transfer", Look::number, Table::unless_empty},
               {"all-reduce", Look::number, Table::unless_empty},
               {"optimiser", Look::number},
               {"recomputes"}});
  Table memory({{"stage", Look::number},
                {"weights", Look::number},
                {"gradients", Look::number},
                {"state", Look::number, Table::unless_empty},
                {"float32 copy", Look::number, Table::unless_empty},
                {"saved", Look::number},
                {"microbatches", Look::number},
                {"memory", Look::number},
                {"headroom", Look::number}});
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const auto& [type, host, layers] = stages[i];
    const StageCost& stage = cost.stages[i];
    const TrainingStage& own = stage.training.value();
    times.add({std::to_string(i + 1), host, layers_cell(layers), scenario.names[layers.first - 1],
               scenario.names[layers.last - 1], format_seconds(own.work.forward_s),
               format_seconds(own.work.backward_s), time_if_any(own.work.transfer_s),
               time_if_any(own.work.reduce_s), format_seconds(own.work.optimizer_s),
               own.recomputes ? "yes" : "no"});
    memory.add({std::to_string(i + 1), format_bytes(own.weights_bytes),
                format_bytes(own.gradient_bytes), size_if_any(own.optimizer_bytes),
                size_if_any(own.master_bytes), format_bytes(own.saved_bytes),
                std::to_string(own.held), format_bytes(stage.memory_bytes),
                std::isfinite(stage.headroom_bytes) ? format_bytes(stage.headroom_bytes) : "-"});
  }
  return times.render(style) + "\n" + memory.render(style);
}

Schedule read_schedule(const yaml::Node& node) {
  const std::string words = fmt::to_string(fmt::join(schedule_names, " "));
  const std::string name = stored::read_text(node, Spelling::word, words.c_str());
  return static_cast<Schedule>(std::ranges::find(schedule_names, name) - schedule_names.begin());
}

const char* title_of(Schedule schedule) {
  return std::array{"1F1B", "GPipe", "interleaved"}.at(static_cast<std::size_t>(schedule));
}

std::string step_text(const Step& step, int batch_size) {
  return fmt::format(
      "{}{} with {} of {}{}", title_of(step.schedule),
      step.stages_per_host > 1 ? fmt::format(" {} to a host,", step.stages_per_host) : "",
      counted(step.microbatches, "microbatch"), batch_size,
      step.replicas > 1 ? fmt::format(" in each of {} replicas", step.replicas) : "");
}

std::vector<Stretch> stretches_of(const Step& step, const std::vector<TrainingStage>& stages) {
  std::vector<StageWork> work;
  work.reserve(stages.size());
  for (const TrainingStage& stage : stages) work.push_back(stage.work);
  std::vector<Stretch> all;
  const std::size_t hosts = step.shape(stages.size()).hosts;
  std::vector<double> ends_s(hosts);
  StepSimulator simulator = step.simulator();
  const Simulation simulation = simulator.run(work, {});
  for (std::size_t i = 0; i < simulation.actions.size(); ++i) {
    const Action& action = simulator.actions()[i];
    const bool is_backward = action.kind == Action::Kind::backward;
    if (!is_backward && action.kind != Action::Kind::forward) continue;
    const auto [start_s, end_s] = simulation.actions[i];
    all.push_back({static_cast<std::size_t>(action.stage),
                   is_backward ? Stretch::Kind::backward : Stretch::Kind::forward, action.item,
                   start_s, end_s});
    ends_s[action.stage % hosts] = end_s;
  }
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const double start_s = stages[i].optimizer_start_s;
    double& end_s = ends_s[i % hosts];
    if (start_s > end_s) all.push_back({i, Stretch::Kind::exchange, 0, end_s, start_s});
    end_s = start_s + work[i].optimizer_s;
    all.push_back({i, Stretch::Kind::optimizer, 0, start_s, end_s});
  }
  return all;
}

std::string schedule_picture(const Step& step, const PipelineCost& cost) {
  constexpr int width = 72;
  constexpr std::string_view letters = "fB=o.";  // by kind, and then for nothing
  const double cell_s = cost.step_s.value() / width;
  if (cell_s == 0 || !std::isfinite(cell_s)) return "";
  std::vector<TrainingStage> stages;
  stages.reserve(cost.stages.size());
  for (const StageCost& stage : cost.stages) stages.push_back(stage.training.value());
  using Cell = std::array<double, letters.size()>;
  std::vector<std::vector<Cell>> lines(step.shape(stages.size()).hosts,
                                       std::vector<Cell>(width, {0, 0, 0, 0, 1}));
  for (const Stretch& one : stretches_of(step, stages)) {
    const double from = one.start_s / cell_s;
    const double to = one.end_s / cell_s;
    for (int cell = static_cast<int>(from); cell < std::min<double>(to, width); ++cell) {
      const double share = std::min(to, cell + 1.0) - std::max<double>(from, cell);
      lines[one.stage % lines.size()][cell][static_cast<std::size_t>(one.kind)] += share;
      lines[one.stage % lines.size()][cell].back() -= share;
    }
  }
  std::string text;
  for (std::size_t i = 0; i < lines.size(); ++i) {
    text += fmt::format("{:>5}  ", i + 1);
    for (const Cell& cell : lines[i])
      text += letters[std::ranges::max_element(cell) - cell.begin()];
    text += "\n";
  }
  return text + "       f forward, B backward, = gradients added up, o optimiser, . idle\n";
}

}  // namespace shardprof
