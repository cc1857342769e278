// shardprof-llama-worker: everything that llama.cpp does with a model. It links no LibTorch.

#include "common/channel.hpp"
#include "worker/runtimes/llama_cpp/conversations.hpp"
#include "worker/runtimes/llama_cpp/joint_job.hpp"

namespace shardprof::llama {
namespace {

class Server {
 public:
  msg::Message answer(const msg::Setup& request) {
    set_up(request);
    return msg::Done{};
  }
  msg::Message answer(const msg::DescribeRuntime& request) {
    return describe_runtime(request.device);
  }
  msg::Message answer(const msg::DescribeModel& request) {
    return msg::SplitDone{GgufFile(request.path).describe()};
  }
  msg::Message answer(const msg::LoadTogether& request) { return job_.emplace(request).loaded(); }
  msg::Message answer(const msg::PassTogether& request) { return job_.value().pass(request); }
  msg::Message answer(const msg::RunPlan& request) { return run_plan(request); }
  msg::Message answer(const msg::EncodeText& request) { return encode_text(request); }
  msg::Message answer(const msg::DecodeIds& request) { return decode_ids(request); }

  template <typename Other>
  msg::Message answer(const Other& /*message*/) {
    throw Error("that cannot be done with a model that llama.cpp runs");
  }

 private:
  std::optional<JointJob> job_;
};

[[noreturn]] void serve(Requests requests) {
  Server server;
  while (const std::optional<Packet> packet = requests.next()) {
    try {
      requests.reply(
          std::visit([&](const auto& request) { return server.answer(request); }, packet->message));
    } catch (const std::exception& error) {
      requests.reply(msg::Failed{error.what()});
    }
  }
  ::_exit(0);
}

}  // namespace
}  // namespace shardprof::llama

int main(int argc, char** argv) try {
  std::optional<shardprof::Requests> requests = shardprof::Requests::of_program(argc, argv);
  if (!requests) return 2;
  // When llama.cpp aborts, it would start a debugger to print where.
  ::setenv("GGML_NO_BACKTRACE", "1", 0);
  shardprof::llama::serve(std::move(*requests));
} catch (const std::exception& error) {
  std::fprintf(stderr, "shardprof-llama-worker: %s\n", error.what());
  return 1;
}
