#include "orchestrator/fleet/leader.hpp"

#include <fmt/format.h>
#include <numeric>
#include <thread>

#include "orchestrator/base/installation.hpp"
#include "orchestrator/base/signals.hpp"
#include "orchestrator/fleet/links.hpp"

namespace shardprof::fleet {

Hosts name_hosts(const std::vector<rpc::Introduction>& ranks) {
  const auto own_name = [](const rpc::Introduction& self) {
    return self.name.empty() ? self.hostname : self.name;
  };
  std::map<std::string, int> seen;
  Hosts hosts;
  for (const rpc::Introduction& self : ranks) {
    std::string name = own_name(self);
    if (std::ranges::count(ranks, name, own_name) > 1) name += fmt::format("-{}", seen[name]++);
    if (std::ranges::count(hosts, name, &Host::name) > 0) {
      throw UsageError("two ranks would be called " + name + "; give one another name with --host");
    }
    hosts.push_back({name, self});
  }
  return hosts;
}

int rank_of(const std::string& name, const Hosts& hosts) {
  const auto found = std::ranges::find(hosts, name, &Host::name);
  if (found != hosts.end()) return static_cast<int>(found - hosts.begin());
  throw UsageError(
      fmt::format("no rank runs on {}, only on {}; start one there, or name one with --host", name,
                  join(hosts, ", ", std::mem_fn(&Host::name))));
}

std::vector<int> lines_of(const Hosts& hosts, Turns turns) {
  std::vector<int> lines(hosts.size());
  std::iota(lines.begin(), lines.end(), 0);
  for (std::size_t a = 0; a < hosts.size() && turns != Turns::none; ++a) {
    for (std::size_t b = 0; b < a; ++b) {
      if (hosts[a].self.machine != hosts[b].self.machine) continue;
      if (turns == Turns::on_shared_cpus && !share_a_cpu(hosts[a].self, hosts[b].self)) continue;
      const auto [first, second] = std::minmax({lines[a], lines[b]});
      std::ranges::replace(lines, second, first);
    }
  }
  return lines;
}

Leader::Leader(const World& world, RankServer& server, double timeout_s)
    : world_(world), server_(server), timeout_s_(timeout_s) {
  server.hooks() = {.poll = [this] { poll_for_server(true); },
                    .pause = [this] { poll_for_server(false); },
                    .tell = [this](RowUpdates updates,
                                   bool /*waits*/) { listener_.receive(0, std::move(updates)); }};
}

std::vector<int> Leader::all_ranks() const {
  std::vector<int> ranks(world_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void Leader::meet() {
  check_versions(world_);
  has_met_ = true;
  std::vector<rpc::Introduction> ranks;
  ranks.reserve(world_.size());
  for (auto& [rank, self] : ask_each(all_ranks(), rpc::Introduce{}))
    ranks.push_back(std::move(self));
  hosts_ = name_hosts(ranks);
  std::map<int, rpc::Name> names;
  for (const int rank : all_ranks()) names[rank] = {hosts_[rank].name};
  ask(std::move(names));
}

std::map<int, RankMessage> Leader::exchange(std::map<int, RankMessage> requests, Order order,
                                            const Listener& listener) {
  listener_ = listener;
  const std::vector<int> lines = order == Order::at_once ? all_ranks() : lines_of(hosts_, turns_);
  for (auto& [rank, request] : requests) {
    auto* measure = std::get_if<rpc::Measure>(&request);
    if (measure == nullptr) continue;
    std::set<int> beside;
    for (const auto& [other, unused] : requests) {
      if (hosts_[other].self.machine == hosts_[rank].self.machine) beside.insert(lines[other]);
    }
    measure->sharers = static_cast<int>(beside.size());
  }
  for (auto& [rank, request] : requests) lines_[lines[rank]].push_back({rank, std::move(request)});
  for (const auto& [line, queue] : lines_) start_next(line);
  for (Backoff backoff; !asked_.empty();) {
    if (const std::optional<RankMessage> request = std::exchange(own_request_, std::nullopt)) {
      try {
        handle(0, server_.answer(*request, world_));
      } catch (const Cancelled&) {
        std::rethrow_exception(failure_);
      }
      if (failure_) std::rethrow_exception(failure_);
    } else if (poll(false)) {
      backoff.reset();
    } else {
      backoff.rest(Backoff::idle);
    }
  }
  lines_.clear();
  listener_ = {};
  return std::exchange(replies_, {});
}

void Leader::start_next(int line) {
  std::deque<Pending>& queue = lines_.at(line);
  if (queue.empty()) return;
  Pending next = std::move(queue.front());
  queue.pop_front();
  auto* measure = std::get_if<rpc::Measure>(&next.request);
  const bool waits = measure != nullptr && next.rank > 0 &&
                     hosts_[next.rank].self.machine == hosts_[0].self.machine;
  if (waits) measure->waits = true;
  asked_[next.rank] = {line, waits};
  if (next.rank == 0) {
    own_request_ = std::move(next.request);
    return;
  }
  // A rank that is frozen never takes a long message.
  Transfer sending = post(world_, next.rank, next.request);
  for (Backoff backoff; !sending.is_done(); backoff.rest(Backoff::brief)) check_silence(next.rank);
}

bool Leader::poll(bool is_timing) {
  bool has_heard = false;
  while (auto taken = take_message(world_, any_rank)) {
    has_heard = true;
    handle(taken->first, std::move(taken->second));
  }
  for (const auto& [rank, asked] : asked_) {
    is_timing = is_timing || (asked.waits && !waiting_.contains(rank));
    if (rank > 0) check_silence(rank);
  }
  listener_.between(!is_timing);
  for (const int rank : std::exchange(waiting_, {})) wait_for(post(world_, rank, rpc::Done{}));
  return has_heard;
}

void Leader::poll_for_server(bool is_timing) {
  try {
    if (!failure_) poll(is_timing);
  } catch (const Error&) {
    failure_ = std::current_exception();
  }
  if (failure_) throw Cancelled();
}

void Leader::handle(int rank, RankMessage message) {
  Asked& asked = asked_.at(rank);
  ++asked.messages;
  if (std::holds_alternative<rpc::Alive>(message)) return;
  if (auto* rows = std::get_if<rpc::Measured>(&message)) {
    if (asked.waits) waiting_.insert(rank);
    listener_.receive(rank, std::move(rows->updates));
    return;
  }
  const int line = asked.line;
  asked_.erase(rank);
  if (const auto* failed = std::get_if<rpc::Failed>(&message)) {
    const std::string cause = who(rank) + " failed: " + failed->cause;
    if (failed->wrong_usage) throw UsageError(cause);
    throw Error(cause);
  }
  replies_[rank] = std::move(message);
  start_next(line);
}

void Leader::check_silence(int rank) {
  // A rank speaks once a second, and names a worker that hangs itself.
  constexpr double allowance_s = 5;
  Asked& asked = asked_.at(rank);
  if (asked.silence.seconds_at(asked.messages) <= timeout_s_ + allowance_s) return;
  throw Error(fmt::format("{} has said nothing for {:g} s; if it is only slow, raise --timeout",
                          who(rank), timeout_s_ + allowance_s));
}

std::string Leader::who(int rank) const {
  const std::string host = hosts_.empty() ? fmt::format("rank {}", rank) : hosts_[rank].name;
  return roles_.contains(rank) ? roles_.at(rank) + " on " + host : host;
}

void Leader::end_job(int status) {
  if (!has_met_) return;
  asked_.erase(0);
  const bool together = asked_.empty() && !is_interrupted();
  std::vector<Transfer> messages;
  for (int rank = 1; rank < world_.size(); ++rank) {
    messages.push_back(post(world_, rank, rpc::Leave{status, together}));
  }
  // A rank may be gone, and must not be waited for.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
  for (Transfer& message : messages) {
    while (!message.is_done() && (together || std::chrono::steady_clock::now() < deadline)) {
      std::this_thread::yield();
    }
  }
  if (together) world_.finish();
}

namespace {

/// Every rank but 0: answers requests until it is told to leave.
class Follower {
 public:
  Follower(const World& world, RankServer& server) : world_(world), server_(server) {
    server.hooks() = {.poll = [this] { poll(); },
                      .pause = [this] { poll(); },
                      .tell =
                          [this](RowUpdates updates, bool waits) {
                            send(rpc::Measured{std::move(updates)});
                            if (waits) next_message();
                          }};
  }
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;
  ~Follower() { server_.hooks() = {}; }

  int run() {
    try {
      check_versions(world_);
      for (;;) send(server_.answer(next_message(), world_));
    } catch (const Cancelled&) {
      if (!leave_->together) return leave_->status;
      world_.finish();
      return 0;  // rank 0 speaks for the job
    } catch (const Interrupted&) {
      return 130;  // and says how to resume it
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<RankMessage> look() {
    if (!leave_) {
      auto taken = take_message(world_, 0);
      if (!taken) return std::nullopt;
      const auto* leave = std::get_if<rpc::Leave>(&taken->second);
      if (leave == nullptr) return std::move(taken->second);
      leave_ = *leave;
    }
    throw Cancelled();
  }

  RankMessage next_message() {
    for (Backoff backoff;; backoff.rest(Backoff::idle)) {
      if (std::optional<RankMessage> message = look()) return std::move(*message);
    }
  }

  void poll() {
    look();  // only `Leave` comes during a request
    if (Clock::now() - last_sent_ > std::chrono::seconds(1)) send(rpc::Alive{});
  }

  void send(const RankMessage& message) {
    if (leave_) throw Cancelled();
    wait_for(post(world_, 0, message));
    last_sent_ = Clock::now();
  }

  const World& world_;
  RankServer& server_;
  std::optional<rpc::Leave> leave_;
  Clock::time_point last_sent_;
};

}  // namespace

int run_job(const std::function<std::unique_ptr<RankServer>()>& start, double timeout_s,
            Console& own_console, const std::function<int(Leader&, RankServer&, Console&)>& lead) {
  std::unique_ptr<RankServer> server;
  const int failure = exit_status_of(
      [&] {
        server = start();
        return 0;
      },
      own_console);
  if (!server && is_interrupted()) return failure;
  // Even after a failure: Open MPI's mpirun can hang if one rank exits while another connects.
  const World world;
  if (!server) return failure;
  catch_signals();  // again, as some of MPI's transports take signals for themselves
  if (world.size() == 1 && find_launcher().ranks > 1) {
    throw UsageError(fmt::format(
        "{} ranks were started, but this one is alone; use the mpirun of {}, or srun --mpi=pmix",
        find_launcher().ranks, mpi_version()));
  }
  if (world.rank() > 0) return Follower(world, *server).run();

  Console console;
  Leader leader(world, *server, timeout_s);
  const int status = exit_status_of(
      [&] {
        leader.meet();
        return lead(leader, *server, console);
      },
      console);
  leader.end_job(status);
  return status;
}

}  // namespace shardprof::fleet
