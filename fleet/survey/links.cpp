#include "fleet/survey/links.hpp"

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

bool share_a_cpu(const letter::Introduction& a, const letter::Introduction& b) {
  return (a.machine == b.machine || a.hostname == b.hostname) &&
         std::ranges::find_first_of(a.cpus, b.cpus) != a.cpus.end();
}

bool is_unsteady(const letter::LinkFigures& link) {
  return link.latency_s > far * link.least_latency_s + harmless_s;
}

std::optional<letter::LinkFigures> own_end(const std::string& host,
                                           const std::vector<Link>& links) {
  std::optional<letter::LinkFigures> best;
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
    const letter::LinkFigures a = own_end(link.from, links).value();
    const letter::LinkFigures b = own_end(link.to, links).value();
    return far * link.bytes_per_s < std::min(a.bytes_per_s, b.bytes_per_s) ||
           link.latency_s > far * std::max(a.latency_s, b.latency_s) + harmless_s;
  });
  return found;
}

}  // namespace shardprof::fleet
