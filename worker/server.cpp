// Answers the orchestrator's requests, for everything that LibTorch does with a model.

#include "worker/server.hpp"

#include <array>
#include <c10/util/Exception.h>
#include <cstdio>
#include <exception>
#include <iostream>
#include <set>
#include <string_view>
#include <torch/version.h>
#include <unistd.h>

#include "common/channel.hpp"
#include "common/error.hpp"
#include "common/text.hpp"
#include "worker/measure/inspect.hpp"
#include "worker/measure/passes.hpp"
#include "worker/measure/range_job.hpp"
#include "worker/measure/setup.hpp"
#include "worker/pipeline/stage_job.hpp"
#include "worker/runtimes/aoti/aoti.hpp"
#include "worker/runtimes/cuts/as_json.hpp"
#include "worker/runtimes/eager/eager.hpp"
#include "worker/runtimes/torchscript/torchscript.hpp"
#include "worker/tensors/error_text.hpp"
#include "worker/tensors/values.hpp"

namespace {

/// In place of the default handler, which prints LibTorch's whole backtrace.
[[noreturn]] void report_and_exit() {
  try {
    if (const std::exception_ptr current = std::current_exception()) {
      std::rethrow_exception(current);
    }
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardprof-worker: %s\n", shardprof::cause_of(error).c_str());
  } catch (...) {
    std::fputs("shardprof-worker: an error of unknown type\n", stderr);
  }
  ::_exit(1);
}

}  // namespace

namespace shardprof {
namespace {

std::vector<const Runtime*> runtimes() {
  // An eager layer's file has all that marks a compiled one's.
  return {&torchscript_runtime(), &eager_runtime(), &aoti_runtime()};
}

void prime_runtimes() {
  for (const Runtime* runtime : runtimes()) runtime->prime();
}

const Runtime& runtime_of(const std::string& path) {
  if (::access(path.c_str(), R_OK) != 0) throw os_error("cannot read " + path);
  for (const Runtime* runtime : runtimes()) {
    if (runtime->recognises(path)) return *runtime;
  }
  throw Error(explain_wrong_file(path));
}

/// Ready to load the file.
const Runtime& runtime_for(const std::string& path) {
  const Runtime& runtime = runtime_of(path);
  if (runtime.load_libraries(path)) runtime.prime();  // enters their operators in the registry
  return runtime;
}

/// The layers of one model name the same libraries.
const Runtime& runtime_for(const std::vector<msg::LayerFile>& files) {
  return runtime_for(files.at(0).path);
}

/// Keeps LibTorch's warnings for the orchestrator, which prints each once for all its workers.
class WarningLog final : public c10::WarningHandler {
 public:
  void process(const c10::Warning& warning) override {
    if (seen_.insert(warning.msg()).second) unsent_.push_back(trim(warning.msg()));
  }
  std::vector<std::string> take() { return std::exchange(unsent_, {}); }

 private:
  std::set<std::string> seen_;
  std::vector<std::string> unsent_;
};

class Server {
 public:
  explicit Server(Requests requests) : requests_(std::move(requests)) {}

  void run() {
    while (std::optional<Packet> packet = requests_.next()) {
      attachment_ = std::move(packet->attachment);
      try {
        std::visit([&](const auto& request) { answer(request); }, packet->message);
      } catch (const std::exception& error) {
        reply(msg::Failed{cause_of(error), dynamic_cast<const UsageError*>(&error) != nullptr});
      }
    }
  }

 private:
  void reply(const msg::Message& message, int attachment = -1) {
    for (std::string& text : warnings_.take()) requests_.reply(msg::Warned{std::move(text)});
    requests_.reply(message, attachment);
  }

  void answer(const msg::Setup& request) {
    set_up_python();
    set_up_process(request, prime_runtimes);
    reply(msg::Done{});
  }

  void answer(const msg::DescribeRuntime& request) {
    reply(describe_runtime(request, prime_runtimes));
  }

  void answer(const msg::HashFiles& request) {
    Hasher hasher;
    for (const std::string& path : request.paths) runtime_of(path).hash(path, hasher);
    reply(msg::Text{hasher.hex()});
  }

  void answer(const msg::HashComputations& request) {
    msg::Texts hashes;
    for (const std::string& path : request.paths) {
      try {
        hashes.texts.push_back(runtime_for(path).hash_computation(path));
      } catch (const std::exception&) {
        hashes.texts.emplace_back();  // the sweep will report this layer
      }
    }
    reply(hashes);
  }

  void answer(const msg::EmbedWeights& request) {
    runtime_for(request.path).embed_weights(request);
    reply(msg::Done{});
  }

  void answer(const msg::FindUncompiled& request) { reply(find_uncompiled(request)); }

  void answer(const msg::JoinLayers& request) {
    runtime_for(request.files).join(request);
    reply(msg::Done{});
  }

  void answer(const msg::FindDtype& request) {
    reply(runtime_for(request.path).weight_types(request.path));
  }

  void answer(const msg::Split& request) {
    reply(msg::SplitDone{runtime_for(request.model).split(request)});
  }

  void answer(const msg::ListModules& request) {
    reply(runtime_for(request.model).list_modules(request));
  }

  void answer(const msg::MakeInputs& request) {
    msg::MadeInputs made;
    const c10::IValue inputs = runtime_for(request.layer_path).make_inputs(request, made);
    Bundle bundle = publish_bundle(request.workload.trains() ? wanting_gradients(inputs) : inputs);
    made.layout = std::move(bundle.layout);
    reply(made, bundle.segment.fd());
  }

  void answer(const msg::MakePrompt& request) {
    Bundle bundle = publish_bundle(prompt_tensor(request.ids));
    reply(msg::MadeInputs{std::move(bundle.layout)}, bundle.segment.fd());
  }

  void answer(const msg::MakeUpOutputs& request) {
    Bundle bundle = publish_bundle(made_up_outputs(request));
    reply(msg::MadeInputs{std::move(bundle.layout)}, bundle.segment.fd());
  }

  void answer(const msg::Evict& request) {
    if (!evictor_) evictor_.emplace(request);
    evictor_->run();
    reply(msg::Done{});
  }

  void answer(const msg::Preload& request) {
    layers_.emplace(runtime_for(request.files), request.files);
    reply(msg::Done{});
  }

  void answer(const msg::Load& request) {
    if (job_) throw Error("a worker measures only one range");
    const Runtime& runtime = runtime_for(request.files);
    if (!layers_) layers_.emplace(runtime, request.files);
    reply(
        job_.emplace(runtime, std::move(*layers_), request, Segment::adopt(std::move(attachment_)))
            .loaded());
  }

  void answer(const msg::Pass& request) {
    if (!job_) throw Error("no layers are loaded");
    std::optional<Segment> outputs;
    const msg::Passed passed = job_->pass(request, outputs);
    reply(passed, outputs ? outputs->fd() : -1);
  }

  void answer(const msg::Loop& request) {
    reply(job_.value().loop(request, StageClocks(std::move(attachment_))));
  }

  void answer(const msg::TimeHandOvers& request) { reply(time_hand_overs(request)); }

  void answer(const msg::Release& /*request*/) {
    reply(job_.value().release());
    ::_exit(0);  // beside the others, where a kill would wait for each in turn
  }

  void answer(const msg::Inspect& request) {
    reply(
        inspect(runtime_for(request.load.files), request, Segment::adopt(std::move(attachment_))));
  }

  void answer(const msg::LoadStage& request) {
    stage_.emplace(runtime_for(request.files), request, Segment::adopt(std::move(attachment_)));
    reply(msg::Text{stage_->device_uuid()});
  }

  void answer(const msg::Connect& request) {
    stage_.value().connect(request, Channel(std::move(attachment_)));
    reply(msg::Done{});
  }

  void answer(const msg::Stream& request) {
    reply(stage_.value().stream(request, StageClocks(std::move(attachment_))));
  }

  void answer(const msg::TimeReference& /*request*/) { reply(msg::Seconds{time_reference()}); }

  void answer(const msg::CheckOutputs& request) {
    std::optional<Segment> values;
    if (request.values) values = Segment::adopt(std::move(attachment_));
    const msg::Chained chained = stage_.value().check_outputs(request, values);
    reply(chained, chained.values ? values.value().fd() : -1);
  }

  void answer(const msg::TrainUnsplit& request) {
    const Mapping memory = Segment::adopt(std::move(attachment_)).map_read_only();
    const c10::IValue inputs = unpack_bundle(request.inputs, memory.bytes());
    reply(train_unsplit(runtime_for(request.parts.at(0)), request,
                        [&](int number) { return microbatch_of(inputs, number); }));
  }

  template <typename Reply>
  void answer(const Reply& /*message*/) {
    throw Error("a worker was sent a message that is not a request");
  }

  Requests requests_;
  WarningLog warnings_;
  c10::WarningUtils::WarningHandlerGuard handles_warnings_{&warnings_};
  UniqueFd attachment_;
  std::optional<LoadedLayers> layers_;
  std::optional<RangeJob> job_;
  std::optional<StageJob> stage_;
  std::optional<Evictor> evictor_;
};

/// Primes the runtime, then answers requests until the orchestrator hangs up. A process that is
/// asked to fork returns from here in each child too, once that child's own channel closes.
void serve(Requests requests) {
  install_host_allocator();
  prime_runtimes();
  Server server(std::move(requests));
  try {
    server.run();
  } catch (...) {
    // Before the channel closes, or the orchestrator would kill this process and misname the cause.
    std::terminate();
  }
}

}  // namespace

}  // namespace shardprof

const char* shardprof_torch_version() { return TORCH_VERSION; }

void shardprof_mark() { shardprof::mark_own_work(); }

int shardprof_serve() {
  std::string flag = "--serve";
  std::array<char*, 2> arguments{nullptr, flag.data()};
  return shardprof_worker_main(arguments.size(), arguments.data());
}

int shardprof_worker_main(int argc, char** argv) try {
  using namespace shardprof;
  if (argc == 2 && std::string_view(argv[1]) == "--version") {
    std::puts("LibTorch " TORCH_VERSION);
    return 0;
  }
  if (argc == 2 && std::string_view(argv[1]) == "--cuts") {
    std::cout << answer_on_cuts({std::istreambuf_iterator<char>(std::cin), {}}) << std::flush;
    ::_exit(0);
  }
  std::optional<Requests> requests = Requests::of_program(argc, argv);
  if (!requests) return 2;
  std::set_terminate(report_and_exit);
  serve(std::move(*requests));
  ::_exit(0);  // LibTorch's static destructors are slow and have nothing to save
} catch (...) {
  report_and_exit();
}
