#include "orchestrator/pipeline/llama_server.hpp"

#include <csignal>
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <thread>

#include "orchestrator/pipeline/transport.hpp"
#include "orchestrator/process/llama_cpp.hpp"

namespace shardprof {

LlamaServer::LlamaServer(const std::string& model, const std::vector<std::string>& flags,
                         double timeout_s)
    : timeout_s_(timeout_s) {
  Launch launch = llama_cpp_launch("llama-server", {"-m", model, "--host", socket_path()});
  launch.arguments.insert(launch.arguments.end(), flags.begin(), flags.end());
  const UniqueFd log(::openat(folder_fd_.get(), "log", O_WRONLY | O_CREAT | O_CLOEXEC, S_IRWXU));
  if (!log) throw os_error("cannot write in " + folder_.path().string());
  launch.fd = log.get();
  launch.as_fd = STDOUT_FILENO;
  launch.joins_errors = true;
  pid_ = start_child(launch);
  try {
    wait_until_loaded();
  } catch (...) {
    stop();
    throw;
  }
}

LlamaServer::~LlamaServer() { stop(); }

// A server that is asked to end tidies up after its OpenMP, which one that is killed cannot.
void LlamaServer::stop() const {
  constexpr int most_waits = 200;
  if (pid_ == 0) return;
  ::kill(pid_, SIGTERM);
  for (int waits = 0; waits < most_waits; ++waits) {
    if (::waitpid(pid_, nullptr, WNOHANG) != 0) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  ::kill(-pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

// A socket's path has room for only 108 bytes, which the folder's own may take up.
std::string LlamaServer::socket_path() const {
  return fmt::format("/proc/{}/fd/{}/server.sock", ::getpid(), folder_fd_.get());
}

void LlamaServer::throw_if_ended() {
  siginfo_t state{};
  if (::waitid(P_PID, pid_, &state, WEXITED | WNOHANG | WNOWAIT) != 0 || state.si_pid == 0) return;
  const ChildState end = wait_for_child(std::exchange(pid_, 0), Until::ended);
  throw Error("llama-server " + to_string(end) + ": " +
              cause_in_log(read_file(folder_.path() / "log")));
}

void LlamaServer::wait_until_loaded() {
  StallTimer timer;
  while (ask("GET /health", "").value_or(Json::object()).value("status", "") != "ok") {
    throw_if_ended();
    if (timer.seconds_at(0) > timeout_s_) throw timed_out("llama-server's load", timeout_s_);
    wait_for_any({}, {std::chrono::milliseconds(1)});
  }
}

std::optional<Json> LlamaServer::ask(const std::string& request_line, const std::string& body) {
  const UniqueFd socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_un address{.sun_family = AF_UNIX};
  socket_path().copy(std::data(address.sun_path), sizeof address.sun_path - 1);
  // Under HTTP/1.0 the reply comes in one piece, and ends with the connection.
  if (::connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) != 0 ||
      !write_all(socket.get(),
                 fmt::format("{} HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                             "Content-Length: {}\r\n\r\n{}",
                             request_line, body.size(), body)))
    return std::nullopt;
  const std::string reply = read_to_end(socket.get(), timeout_s_);
  const std::size_t headers_end = reply.find("\r\n\r\n");
  if (headers_end == std::string::npos) return std::nullopt;
  Json json =
      Json::parse(valid_utf8(reply.substr(headers_end)), nullptr, /*allow_exceptions=*/false);
  return json.is_structured() ? std::optional(std::move(json)) : std::nullopt;
}

msg::Tokens LlamaServer::converse(const msg::Tokens& prompts, int tokens, msg::Generated& times) {
  const Json request{{"prompt", prompts},  {"n_predict", tokens},   {"temperature", 0},
                     {"ignore_eos", true}, {"cache_prompt", false}, {"return_tokens", true}};
  std::optional<Json> reply = ask("POST /completion", request.dump());
  if (!reply) {
    wait_for_any({}, {std::chrono::milliseconds(500)});  // It may still be on its way out.
    throw_if_ended();
    throw Error("llama-server has closed the connection with no answer");
  }
  if (reply->contains("error"))
    throw Error("llama-server has refused the prompt: " + reply->at("error").dump());
  if (!reply->is_array()) reply = Json::array({*reply});
  msg::Tokens answers(prompts.size());
  double first_ms = 0;
  double each_ms = 0;
  try {
    for (const Json& answer : *reply) {
      answer.at("tokens").get_to(answers.at(answer.value("index", 0U)));
      const Json& timings = answer.at("timings");
      first_ms = std::max(first_ms, timings.at("prompt_ms").get<double>());
      // The prompt's pass gives the first token. A user whose prompt was read early has waited for
      // the others', so the quickest shows the time of a token.
      const double own_ms = timings.at("predicted_ms").get<double>() /
                            std::max(timings.at("predicted_n").get<int>() - 1, 1);
      each_ms = each_ms > 0 ? std::min(each_ms, own_ms) : own_ms;
    }
  } catch (const Json::exception& error) {
    throw Error(std::string("this llama-server's answer has no times or tokens: ") + error.what());
  }
  times.ttft_s.push_back(first_ms / 1000);
  if (tokens > 1) times.tpot_s.push_back(each_ms / 1000);
  return answers;
}

}  // namespace shardprof
