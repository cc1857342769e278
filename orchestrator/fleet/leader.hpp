// Rank 0's side of the conversation.
//
// Rank 0 has one thread, so that it does nothing behind the back of a pass that is timed on its
// machine. It does its own share of a request inline, and looks after the others from the hooks of
// its `RankServer`.
#pragma once

#include <deque>

#include "orchestrator/fleet/protocol.hpp"
#include "orchestrator/fleet/rank_server.hpp"

namespace shardprof::fleet {

struct Host {
  std::string name;
  rpc::Introduction self;
};

/// By rank.
using Hosts = std::vector<Host>;

/// Each rank's --host, else its hostname, numbered where several ranks have the same. Throws if two
/// would have one name.
Hosts name_hosts(const std::vector<rpc::Introduction>& ranks);

/// Throws, listing the names that there are, if there is none.
int rank_of(const std::string& name, const Hosts& hosts);

/// By rank: the first of the ranks with which it takes turns.
std::vector<int> lines_of(const Hosts& hosts, Turns turns);

/// Hears of rows while they are measured.
struct Listener {
  std::function<void(int rank, RowUpdates updates)> receive;
  /// Called often. Where rank 0's machine is not quiet, work would disturb a pass.
  std::function<void(bool is_quiet)> between = [](bool /*is_quiet*/) {};
};

class Leader {
 public:
  /// A rank fails that says nothing for `timeout_s` while it has a request.
  Leader(const World& world, RankServer& server, double timeout_s);
  Leader(const Leader&) = delete;
  Leader& operator=(const Leader&) = delete;
  ~Leader() { server_.hooks() = {}; }

  /// The first thing to do.
  void meet();
  const Hosts& hosts() const { return hosts_; }

  enum class Order { at_once, for_timing };
  /// What `Order::for_timing` follows.
  void measure_by(Turns turns) { turns_ = turns; }
  /// Waits for all the replies, and returns them by rank. Throws, naming the host, if one fails.
  template <typename Request>
  std::map<int, typename Request::Reply> ask(std::map<int, Request> requests,
                                             Order order = Order::at_once,
                                             const Listener& listener = {}) {
    std::map<int, RankMessage> messages;
    for (auto& [rank, request] : requests) messages.emplace(rank, std::move(request));
    std::map<int, typename Request::Reply> replies;
    for (auto& [rank, reply] : exchange(std::move(messages), order, listener)) {
      replies.emplace(rank, std::get<typename Request::Reply>(std::move(reply)));
    }
    return replies;
  }

  /// The same request to each of those ranks.
  template <typename Request>
  auto ask_each(const std::vector<int>& ranks, const Request& request,
                Order order = Order::at_once) {
    std::map<int, Request> requests;
    for (const int rank : ranks) requests.emplace(rank, request);
    return ask(std::move(requests), order);
  }
  std::vector<int> all_ranks() const;

  /// From now on errors name the rank by this, beside its host.
  void give_role(int rank, std::string role) { roles_[rank] = std::move(role); }

  /// The last thing to do, once any error is printed: mpirun ends rank 0 when another rank exits.
  void end_job(int status);

 private:
  std::map<int, RankMessage> exchange(std::map<int, RankMessage> requests, Order order,
                                      const Listener& listener);
  void start_next(int line);
  /// Handles all that has arrived; true if anything had.
  bool poll(bool is_timing);
  /// The same, from within the server's work.
  void poll_for_server(bool is_timing);
  void handle(int rank, RankMessage message);
  void check_silence(int rank);
  std::string who(int rank) const;

  const World& world_;
  RankServer& server_;
  double timeout_s_;
  Hosts hosts_;
  std::map<int, std::string> roles_;
  bool has_met_ = false;
  Turns turns_ = Turns::on_shared_cpus;

  // Of the exchange under way:
  struct Pending {
    int rank = 0;
    RankMessage request;
  };
  struct Asked {
    int line = 0;
    bool waits = false;
    std::uint64_t messages = 0;
    StallTimer silence;
  };
  std::map<int, std::deque<Pending>> lines_;  // each is served one at a time
  std::map<int, Asked> asked_;
  std::optional<RankMessage> own_request_;
  std::set<int> waiting_;  // the ranks on this machine that have paused for a save
  std::map<int, RankMessage> replies_;
  Listener listener_;
  std::exception_ptr failure_;
};

/// Starts this rank's server, and joins the MPI job. Rank 0 runs `lead`, with the hosts met, and
/// the others follow. `own_console` is for messages about this host. Returns the exit status.
int run_job(const std::function<std::unique_ptr<RankServer>()>& start, double timeout_s,
            Console& own_console, const std::function<int(Leader&, RankServer&, Console&)>& lead);

}  // namespace shardprof::fleet
