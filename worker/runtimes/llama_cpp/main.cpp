// The worker for GGUF files. It is preloaded into the user's llama-completion, and serves the
// orchestrator in place of that program's `main`. So it runs with exactly that program's libraries.

#include <cstdio>

#include "common/channel.hpp"
#include "worker/runtimes/llama_cpp/conversations.hpp"
#include "worker/runtimes/llama_cpp/joint_job.hpp"

namespace shardprof::llama {
namespace {

class Server {
 public:
  explicit Server(const Requests& requests) : requests_(requests) {}

  msg::Message answer(const msg::Setup& request) {
    set_up(request, [this](const std::string& cause) {
      requests_.reply(msg::Failed{cause});
      ::_exit(1);
    });
    return msg::Done{};
  }
  msg::Message answer(const msg::DescribeRuntime& request) {
    return describe_runtime(request.device);
  }
  msg::Message answer(const msg::DescribeModel& request) {
    return msg::SplitDone{GgufFile(request.path).describe()};
  }
  msg::Message answer(const msg::CopyHeader& request) {
    GgufFile(request.path).copy_header(request.output);
    return msg::SplitDone{GgufFile(request.output).describe()};
  }
  msg::Message answer(const msg::ListDevices& /*request*/) { return list_devices(); }
  msg::Message answer(const msg::LoadTogether& request) { return job_.emplace(request).loaded(); }
  msg::Message answer(const msg::PassTogether& request) { return job_.value().pass(request); }
  msg::Message answer(const msg::WatchPlan& request) { return watch_plan(request); }
  msg::Message answer(const msg::CheckTokens& request) { return check_tokens(request); }
  msg::Message answer(const msg::EncodeText& request) { return encode_text(request); }
  msg::Message answer(const msg::DecodeIds& request) { return decode_ids(request); }

  template <typename Other>
  msg::Message answer(const Other& /*message*/) {
    throw Error("that cannot be done with a model that llama.cpp runs");
  }

 private:
  const Requests& requests_;
  std::optional<JointJob> job_;
};

int serve(int argc, char** argv, char** /*environment*/) try {
  std::optional<Requests> requests = Requests::of_program(argc, argv);
  if (!requests) return 2;
  ::unsetenv("LD_PRELOAD");
  Server server(*requests);
  while (const std::optional<Packet> packet = requests->next()) {
    try {
      requests->reply(
          std::visit([&](const auto& request) { return server.answer(request); }, packet->message));
    } catch (const std::exception& error) {
      requests->reply(msg::Failed{error.what()});
    }
  }
  ::_exit(0);
} catch (const std::exception& error) {
  std::fprintf(stderr, "shardprof's worker for llama.cpp: %s\n", error.what());
  return 1;
}

}  // namespace

/// A package may start the program through a shell, which is left alone.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): libc's own name
extern "C" int __libc_start_main(Main main, int argc, char** argv, void* initialise, void* finish,
                                 void* finish_loader, void* stack_end) {
  using Start = api::Function<int(Main, int, char**, void*, void*, void*, void*)>;
  set_program(main);
  return Start("__libc_start_main")(api::llama_init_from_model.exists() ? serve : main, argc, argv,
                                    initialise, finish, finish_loader, stack_end);
}

}  // namespace shardprof::llama
