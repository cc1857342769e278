#include "orchestrator/fleet/links.hpp"

#include <chrono>
#include <ctime>
#include <thread>

#include "orchestrator/base/signals.hpp"
#include "orchestrator/results/statistics.hpp"

namespace shardprof::fleet {
namespace {

// Two figures of links differ if one is this many times the other, and a latency also so much more.
constexpr double far = 2;
constexpr double harmless_s = 0.001;

}  // namespace

std::set<std::pair<int, int>> pairs_to_probe(const Hosts& hosts) {
  constexpr int partners = 3;
  const auto count = static_cast<int>(hosts.size());
  const auto are_together = [&](int a, int b) {
    return hosts[a].self.hostname == hosts[b].self.hostname;
  };
  bool is_one_host = true;
  for (int rank = 1; rank < count; ++rank) is_one_host = is_one_host && are_together(0, rank);
  std::set<std::pair<int, int>> pairs;
  for (int rank = 0; rank < count; ++rank) {
    for (int step = 1, found = 0; step < count && found < partners; ++step) {
      const int other = (rank + step) % count;
      if (are_together(rank, other) && !is_one_host) continue;
      pairs.insert(std::minmax(rank, other));
      ++found;
    }
  }
  return pairs;
}

bool share_a_cpu(const rpc::Introduction& a, const rpc::Introduction& b) {
  return (a.machine == b.machine || a.hostname == b.hostname) &&
         std::ranges::find_first_of(a.cpus, b.cpus) != a.cpus.end();
}

bool is_unsteady(const rpc::LinkFigures& link) {
  return link.latency_s > far * link.least_latency_s + harmless_s;
}

std::optional<rpc::LinkFigures> own_end(const std::string& host, const std::vector<Link>& links) {
  std::optional<rpc::LinkFigures> best;
  for (const Link& link : links) {
    if (link.from != host && link.to != host) continue;
    if (!best) best = {link.bytes_per_s, link.latency_s};
    best = {std::max(best->bytes_per_s, link.bytes_per_s),
            std::min(best->latency_s, link.latency_s)};
  }
  return best;
}

std::vector<Link> unexplained_links(const std::vector<Link>& links) {
  std::vector<Link> found;
  std::ranges::copy_if(links, std::back_inserter(found), [&](const Link& link) {
    const rpc::LinkFigures a = own_end(link.from, links).value();
    const rpc::LinkFigures b = own_end(link.to, links).value();
    return far * link.bytes_per_s < std::min(a.bytes_per_s, b.bytes_per_s) ||
           link.latency_s > far * std::max(a.latency_s, b.latency_s) + harmless_s;
  });
  return found;
}

namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t most_bytes = 16 << 20;

/// From the end that leads: `out` bytes follow, and `back` are to be returned, unless it is over.
struct Trip {
  std::uint64_t out = 0;
  std::uint64_t back = 0;
  std::uint64_t is_over = 0;
  std::uint64_t is_relayed =
      0;  // both ends wait as a pipeline's ranks do, and count their CPU time
};

class Probe {
 public:
  Probe(const World& world, const rpc::ProbeLink& request, LeaderHooks& hooks)
      : world_(world), peer_(request.peer), shares_cpu_(request.shares_cpu), hooks_(hooks) {}

  rpc::LinkFigures lead() {
    constexpr int pings = 51;
    time_trip({});  // opens the connection
    const Summary round_trips = time_trips({}, pings);
    const double round_trip_s = round_trips.p50;
    const double bytes_per_s =
        std::min(bandwidth(&Trip::out, round_trip_s), bandwidth(&Trip::back, round_trip_s));
    constexpr double longest_s = 0.1;
    constexpr int relays = 5;
    for (std::uint64_t bytes = most_bytes >> 12; bytes <= most_bytes; bytes *= 4) {
      // Two sizes, to have a slope.
      if (costs_s_.size() >= 2 && static_cast<double>(bytes) > longest_s * bytes_per_s) break;
      time_trips({.out = bytes, .back = bytes, .is_relayed = 1}, relays);
    }
    announce({.is_over = 1});
    return {bytes_per_s, round_trip_s / 2, round_trips.min / 2, hand_over()};
  }

  rpc::LinkFigures follow() {
    for (;;) {
      await(world_.receive(peer_, Tag::probe, trip_buffer()));
      if (trip_->is_over != 0) return {.hand_over = hand_over()};
      if (trip_->out > 0) receive(trip_->out);
      send(trip_->back);
    }
  }

 private:
  struct Costs {
    std::vector<double> send_s;
    std::vector<double> receive_s;
  };

  std::vector<HandOver> hand_over() const {
    std::vector<HandOver> found;
    found.reserve(costs_s_.size());
    for (const auto& [bytes, costs] : costs_s_)
      found.push_back({bytes, summarise(costs.send_s).p50, summarise(costs.receive_s).p50});
    return found;
  }

  void send(std::uint64_t bytes) {
    carry(bytes, &Costs::send_s, [&] { return world_.send(peer_, Tag::probe, payload(bytes)); });
  }

  void receive(std::uint64_t bytes) {
    carry(bytes, &Costs::receive_s,
          [&] { return world_.receive(peer_, Tag::probe, payload(bytes)); });
  }

  void carry(std::uint64_t bytes, std::vector<double> Costs::* side,
             const std::function<Transfer()>& begin) {
    if (trip_->is_relayed == 0) return await(begin());
    const std::clock_t start = std::clock();
    wait_for(begin());
    (costs_s_[bytes].*side).push_back(static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
    hooks_.poll();
  }

  double bandwidth(std::uint64_t Trip::* direction, double round_trip_s) {
    constexpr double long_enough_s = 0.1;
    constexpr int repeats = 5;
    Trip trip;
    trip.*direction = most_bytes >> 8;
    while (trip.*direction < most_bytes && time_trip(trip) < long_enough_s + 10 * round_trip_s) {
      trip.*direction *= 2;
    }
    const double seconds = time_trips(trip, repeats).p50;
    return static_cast<double>(trip.*direction) / std::max(seconds - round_trip_s, seconds / 2);
  }

  /// So many, or fewer if they are slow.
  Summary time_trips(const Trip& trip, int most) {
    constexpr std::size_t least = 3;
    constexpr double enough_s = 0.4;
    std::vector<double> trips_s;
    for (double spent_s = 0;
         std::ssize(trips_s) < most && (trips_s.size() < least || spent_s < enough_s);) {
      spent_s += trips_s.emplace_back(time_trip(trip));
    }
    return summarise(trips_s);
  }

  double time_trip(const Trip& trip) {
    const Clock::time_point start = Clock::now();
    announce(trip);
    if (trip.out > 0) send(trip.out);
    receive(trip.back);
    return std::chrono::duration<double>(Clock::now() - start).count();
  }

  void announce(const Trip& trip) {
    *trip_ = trip;
    await(world_.send(peer_, Tag::probe, trip_buffer()));
  }

  /// It spins, as a sleep would count as latency, and nothing else is being timed.
  void await(Transfer transfer) {
    while (!transfer.is_done()) {
      // On a busy host a yield gives away a whole time slice.
      if (shares_cpu_) std::this_thread::yield();
      if (Clock::now() < next_look_) continue;
      throw_if_interrupted();
      hooks_.poll();
      next_look_ = Clock::now() + std::chrono::milliseconds(100);
    }
  }

  Buffer trip_buffer() const { return {std::as_writable_bytes(std::span(trip_.get(), 1)), trip_}; }
  Buffer payload(std::size_t size) const {
    return {payload_.bytes.first(std::min(size, most_bytes)), payload_.owner};
  }

  const World& world_;
  int peer_;
  bool shares_cpu_;
  LeaderHooks& hooks_;
  std::shared_ptr<Trip> trip_ = std::make_shared<Trip>();
  Buffer payload_ = Buffer::of_size(most_bytes);
  Clock::time_point next_look_;
  std::map<std::uint64_t, Costs> costs_s_;  // by size
};

}  // namespace

rpc::LinkFigures probe_link(const World& world, const rpc::ProbeLink& request, LeaderHooks& hooks) {
  Probe probe(world, request, hooks);
  return request.leads ? probe.lead() : probe.follow();
}

}  // namespace shardprof::fleet
