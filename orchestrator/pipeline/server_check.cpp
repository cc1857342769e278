#include "orchestrator/pipeline/server_check.hpp"

#include <fmt/format.h>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/plan/formats/consumers.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof {
namespace {

using Answers = std::vector<Answer>;

class ServerClient {
 public:
  explicit ServerClient(const ServerRequest& asked) : asked_(asked) {
    const Json found = ask(Json::object());
    model = found.at("model");
    kind = found.at("server");
    if (found.at("context").is_number_integer()) context = found.at("context").get<std::int64_t>();
  }

  Answers send(const std::vector<Request>& requests) const {
    Json question{{"model", model}, {"vocabulary", vocabulary}};
    for (const auto& [arrival_s, prompt, gen] : requests)
      question["requests"].push_back({arrival_s, prompt, gen});
    Answers answers;
    for (const Json& one : ask(question)) answers.push_back({one.at(0), one.at(1)});
    return answers;
  }

  std::string model;
  std::string kind;
  std::optional<std::int64_t> context;
  std::int64_t vocabulary = 0;

 private:
  Json ask(Json question) const {
    const StagingFolder scratch = StagingFolder::temporary();
    const fs::path file = scratch.path() / "question.json";
    question.update({{"url", asked_.url}, {"timeout", asked_.timeout_s}});
    OutputFile(file, OutputFile::read_first).replace(json_text(question));
    return Json::parse(run_python("shardprof_export.client", {file}));
  }

  const ServerRequest& asked_;
};

/// Requests that are sent at once to an idle server, and what they took in a few runs.
struct Probe {
  std::vector<Request> requests;
  std::vector<double> first_s;
  std::vector<double> rest_s;

  /// Returns the means of the time to the first token, and of that from there to the last.
  static std::pair<double, double> means_of(const Answers& answers) {
    std::pair<double, double> means;
    for (const auto& [first, last] : answers) {
      means.first += first / static_cast<double>(answers.size());
      means.second += (last - first) / static_cast<double>(answers.size());
    }
    return means;
  }
};

/// Lone prompts tell the prefill's factors, and bursts of each size the decode's.
class Calibrator {
 public:
  explicit Calibrator(const Load& load) : server_(load.server) {
    constexpr int enough_tokens = 32;
    const RequestList& list = *load.list;
    const int prompt = list.mean(&Request::prompt);
    const int longest = std::ranges::max(list.requests, {}, &Request::prompt).prompt;
    const int gen = std::min(list.mean(&Request::gen), enough_tokens);
    Calibration& found = server_.calibration = {};
    add_probe(1, 1, 1);
    for (const int tokens : std::set{prompt / 4, prompt, longest}) {
      if (tokens < 8) continue;
      found.prefill.push_back({tokens});
      add_probe(1, tokens, 1);
    }
    for (int users = 1; gen > 1; users = std::min(2 * users, server_.sequences)) {
      found.decode.push_back({users});
      add_probe(users, prompt, gen);
      if (users == server_.sequences) break;
    }
  }

  Calibration run(const ServerClient& client) {
    constexpr int runs = 3;
    for (Probe& probe : probes_) {
      // A server may tidy up after the probe before, or compile for a new size.
      client.send(probe.requests);
      for (int run = 0; run < runs; ++run) {
        const auto [first_s, rest_s] = Probe::means_of(client.send(probe.requests));
        probe.first_s.push_back(first_s);
        probe.rest_s.push_back(rest_s);
      }
    }
    // Each factor mostly decides its own probe, so a few rounds of corrections settle them all.
    constexpr int rounds = 12;
    for (int round = 0; round < rounds; ++round) correct();
    return server_.calibration;
  }

 private:
  void add_probe(int users, int prompt, int gen) {
    std::vector<Request>& requests = probes_.emplace_back().requests;
    for (int user = 0; user < users; ++user) requests.push_back({1e-6 * user, prompt, gen});
  }

  void correct() {
    constexpr double least_factor = 1e-3;
    constexpr double most_step = 4;
    Calibration& found = server_.calibration;
    const auto predict = [&](const Probe& probe) {
      return Probe::means_of(serve(server_, probe.requests));
    };
    const auto scale = [&](Calibration::Point& point, double measured_s, double predicted_s) {
      if (predicted_s <= 0) return;
      const double step = std::clamp(measured_s / predicted_s, 1 / most_step, most_step);
      point.factor = std::clamp(point.factor * step, least_factor, 1 / least_factor);
    };
    auto probe = probes_.begin();
    found.request_s =
        std::max(found.request_s + summarise(probe->first_s).p50 - predict(*probe).first, 0.0);
    const double fixed_s = predict(*probe++).first;
    for (Calibration::Point& point : found.prefill) {
      scale(point, summarise(probe->first_s).p50 - fixed_s, predict(*probe).first - fixed_s);
      ++probe;
    }
    for (Calibration::Point& point : found.decode) {
      // How the prompts fall into batches moves time between the two parts, but keeps their sum.
      const auto [first_s, rest_s] = predict(*probe);
      const double measured_first_s = point.size == 1 ? first_s : summarise(probe->first_s).p50;
      scale(point, measured_first_s + summarise(probe->rest_s).p50 - first_s, rest_s);
      ++probe;
    }
  }

  Server server_;
  std::vector<Probe> probes_;
};

/// Every model has ids below this.
constexpr std::int64_t least_vocabulary = 100;

std::int64_t vocabulary_of(const Results& profile) {
  const auto first = profile.inputs.find(1);
  if (first == profile.inputs.end() || first->second.tensors.empty()) return least_vocabulary;
  return first->second.tensors[0].limit > 0 ? first->second.tensors[0].limit : least_vocabulary;
}

void check_server(const ServerClient& client, const Pipeline& pipeline, const Load& load) {
  const Scenario& scenario = pipeline.scenario;
  const bool is_llama = scenario.profiles[0].under_llama_cpp();
  const std::string planned = is_llama ? llama_cpp_name : scenario.consumer;
  const bool differs =
      (is_llama || counts_blocks(planned)) ? client.kind != planned : client.kind == llama_cpp_name;
  if (differs && client.kind != "other") {
    throw Error(fmt::format("the server is {}, but the plan is for {}", client.kind,
                            planned.empty() ? "PyTorch" : planned));
  }
  if (client.context && load.list->longest > *client.context) {
    throw Error(
        fmt::format("a request takes {} tokens, but the server's context is {}; start it with the "
                    "plan's command",
                    load.list->longest, *client.context));
  }
}

}  // namespace

ServerVerdict verify_server(VerifyRequest request, const ServerRequest& asked, Console& console) {
  std::optional<OutputFile> output;
  if (!asked.calibrate.empty()) output.emplace(asked.calibrate, calibration_kind);
  catch_signals();
  ServerClient client(asked);
  PlanRequest& wanted = request.plan;
  if (wanted.cuts_for.empty() && request.partition.empty() && !request.saved &&
      counts_blocks(client.kind))
    wanted.cuts_for = client.kind;
  const std::unique_ptr<Pipeline> pipeline = plan_to_verify(request, console);
  const Scenario& scenario = pipeline->scenario;
  Load load = pipeline->load();
  check_server(client, *pipeline, load);
  // A server may have been given another name for it.
  if (fs::path(client.model).filename() != fs::path(scenario.model_name).filename()) {
    console.warning(printable(fmt::format("the server calls its model {}, but the profile is of {}",
                                          client.model, scenario.model_name)));
  }
  client.vocabulary = vocabulary_of(scenario.profiles[0]);
  if (load.replicas > 1)
    console.note(fmt::format("this is one of {} replicas, so it gets its share of the requests",
                             load.replicas));

  client.send(load.burst(std::min(load.server.sequences, 2)));  // It warms the server up.
  if (output) {
    console.note("calibrating");
    Calibration& found = load.server.calibration = Calibrator(load).run(client);
    found.server = client.kind;
    found.model_name = scenario.model_name;
    found.setting = Calibration::setting_of(scenario.profiles);
    found.tensor_parallel = scenario.layout.degree;
    found.stages = static_cast<int>(pipeline->plan.stages.size());
    output->replace(calibration_text(found));
    console.note("wrote " + asked.calibrate + ", for --calibration");
  }

  // A short burst also fills and drains the server, which its simulation does too.
  const std::vector<Request> burst = load.burst(std::max(3 * load.server.sequences, 8));
  console.note(fmt::format("sending {} at once", counted(std::ssize(burst), "request")));
  const double predicted_most = load.kept_up();
  const double measured_most = predicted_most * duration_of(burst, serve(load.server, burst)) /
                               duration_of(burst, client.send(burst));

  constexpr double usual_share = 0.6;
  constexpr double usual_s = 60;
  ServerVerdict verdict{.heading = pipeline->heading(), .server = client.kind};
  const Traffic& traffic = pipeline->request.traffic;
  const std::optional<double> own_rate = traffic.wants_highest ? std::nullopt : load.list->own_rate;
  verdict.rate = traffic.rate.value_or(own_rate.value_or(usual_share * measured_most));
  if (verdict.rate >= measured_most) {
    throw Error(
        fmt::format("the server cannot keep up with {}; the highest rate that it can is about {}",
                    rate_text(verdict.rate, "requests"), rate_text(measured_most, "requests")));
  }
  verdict.count = asked.count.value_or(
      static_cast<int>(std::clamp(usual_s * verdict.rate / load.replicas, 20.0, 2000.0)));
  const std::vector<Request> requests = load.arriving(verdict.rate, verdict.count);
  console.note(fmt::format("sending {} over {}", counted(verdict.count, "request"),
                           format_seconds(requests.back().arrival_s)));
  verdict.measured = Latencies::of(requests, client.send(requests)).values();
  verdict.predicted = Latencies::of(requests, serve(load.server, requests)).values();
  verdict.measured["saturated_requests_per_s"] = measured_most;
  verdict.predicted["saturated_requests_per_s"] = predicted_most;
  const std::string& calibrated = load.server.calibration.server;
  verdict.times_of = !calibrated.empty()                      ? calibrated
                     : scenario.profiles[0].under_llama_cpp() ? llama_cpp_name
                                                              : "pytorch";
  return verdict;
}

}  // namespace shardprof
