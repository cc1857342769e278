#include "orchestrator/plan/server/batching.hpp"

#include <deque>
#include <set>

#include "orchestrator/plan/simulate.hpp"

namespace shardprof {
namespace {

/// Every number up to `dense`, then doublings, and `most`.
std::vector<int> sizes_to(int most, int dense) {
  std::vector<int> sizes;
  for (int size = 1; size < most; size = size < dense ? size + 1 : 2 * size) sizes.push_back(size);
  sizes.push_back(most);
  return sizes;
}

/// Adds the table's line at that size to `sum`, with one weight for stages and one for links.
void add_between(const std::vector<int>& sizes, const std::vector<std::vector<double>>& table,
                 double size, double weight, double link_weight, std::vector<double>& sum) {
  const auto above = std::min<std::size_t>(std::ranges::lower_bound(sizes, size) - sizes.begin(),
                                           sizes.size() - 1);
  const std::size_t below = std::max<std::size_t>(above, 1) - 1;
  const double share = above == below ? 0 : (size - sizes[below]) / (sizes[above] - sizes[below]);
  for (std::size_t i = 0; i < sum.size(); ++i) {
    sum[i] += (i % 2 == 0 ? weight : link_weight) *
              (table[below][i] + share * (table[above][i] - table[below][i]));
  }
}

class Batcher {
 public:
  Batcher(const Server& server, const std::vector<Request>& requests)
      : server_(server),
        requests_(requests),
        actions_(pass_actions(1, server.times.stages())),
        seconds_(actions_.size()),
        answers_(requests.size()),
        free_pages_(server.cache.pages) {}

  std::vector<Answer> run() && {
    while (arrived_ < requests_.size() || !waiting_.empty() || !running_.empty()) {
      catch_up();
      const bool has_room = std::ssize(in_flight_) < server_.times.stages();
      if (has_room && form_batch()) {
        send_batch();
        continue;
      }
      double next_s = in_flight_.empty() ? std::numeric_limits<double>::max() : in_flight_.front();
      if (has_room && arrived_ < requests_.size())
        next_s = std::min(next_s, requests_[arrived_].arrival_s);
      if (next_s == std::numeric_limits<double>::max() && !waiting_.empty())
        throw Error("a request does not fit in the server's cache");
      now_s_ = next_s;
    }
    return std::move(answers_);
  }

 private:
  struct Sequence {
    std::size_t request = 0;
    int known = 0;     // It counts the prompt's tokens and the answer's so far.
    int computed = 0;  // So many of those are in the cache.
    int left = 0;
    std::int64_t pages = 0;
    double ready_s = 0;
    bool is_prompt = true;
  };

  void catch_up() {
    while (!in_flight_.empty() && in_flight_.front() <= now_s_) in_flight_.pop_front();
    for (; arrived_ < requests_.size() && requests_[arrived_].arrival_s <= now_s_; ++arrived_)
      waiting_.push_back({arrived_, requests_[arrived_].prompt, 0, requests_[arrived_].gen});
    std::erase_if(running_, [&](const Sequence& one) {
      const bool has_ended = one.left == 0 && one.ready_s <= now_s_;
      if (has_ended) free_pages_ += one.pages;
      return has_ended;
    });
  }

  /// It returns false if there is nothing to do.
  bool form_batch() {
    batch_.decodes = 0;
    batch_.contexts = 0;
    batch_.chunks.clear();
    yielding_.clear();
    budget_ = server_.batch_tokens;
    const bool has_evicted = server_.mixes && add_decodes();
    for (std::size_t i = 0; i < running_.size() && budget_ > 0; ++i) {
      if (running_[i].is_prompt) add_chunk(i);
    }
    while (!has_evicted && !waiting_.empty() && budget_ > 0 &&
           std::ssize(running_) < server_.sequences && reserve(waiting_.front())) {
      running_.push_back(waiting_.front());
      waiting_.pop_front();
      add_chunk(running_.size() - 1);
    }
    if (!server_.mixes && batch_.chunks.empty()) add_decodes();
    return budget_ < server_.batch_tokens;
  }

  /// It returns whether a request has lost its cache.
  bool add_decodes() {
    bool has_evicted = false;
    for (std::size_t i = 0; i < running_.size() && budget_ > 0; ++i) {
      if (running_[i].is_prompt || running_[i].left == 0 || running_[i].ready_s > now_s_) continue;
      // A request whose token is still under way gives way only once that has come back.
      bool has_room = reserve(running_[i]);
      while (!has_room && running_.back().ready_s <= now_s_) {
        const bool is_itself = running_.size() == i + 1;
        if (is_itself && i == 0) throw Error("a request does not fit in the server's cache");
        evict_latest();
        has_evicted = true;
        if (is_itself) break;
        has_room = reserve(running_[i]);
      }
      if (!has_room) return true;
      ++batch_.decodes;
      batch_.contexts += running_[i].known;
      --budget_;
      yielding_.push_back(i);
    }
    return has_evicted;
  }

  void add_chunk(std::size_t index) {
    Sequence& one = running_[index];
    const int end = std::min(one.known, one.computed + budget_);
    budget_ -= end - one.computed;
    batch_.chunks.push_back({std::exchange(one.computed, end), end});
    if (end == one.known) yielding_.push_back(index);
  }

  bool reserve(Sequence& one) {
    const std::int64_t more = server_.cache.pages_for(one.known) - one.pages;
    if (more > free_pages_) return false;
    free_pages_ -= more;
    one.pages += more;
    return true;
  }

  void evict_latest() {
    const Sequence& one = running_.back();
    free_pages_ += one.pages;
    waiting_.push_front({one.request, one.known, 0, one.left});
    running_.pop_back();
  }

  void send_batch() {
    server_.times.fill(batch_, server_.calibration, seconds_);
    double end_s = now_s_;
    for (std::size_t i = 0; i < actions_.size(); ++i)
      end_s = simulator_.run(actions_[i], end_s, std::max(seconds_[i], 0.0)).end_s;
    in_flight_.insert(std::ranges::upper_bound(in_flight_, end_s), end_s);
    for (const std::size_t index : yielding_) {
      Sequence& one = running_[index];
      const Request& request = requests_[one.request];
      Answer& answer = answers_[one.request];
      answer.last_s = end_s - request.arrival_s + server_.calibration.request_s;
      if (one.left-- == request.gen) answer.first_s = answer.last_s;
      ++one.known;
      one.ready_s = end_s;
      one.is_prompt = false;
    }
  }

  const Server& server_;
  const std::vector<Request>& requests_;
  std::vector<Action> actions_;
  std::vector<double> seconds_;
  std::vector<Answer> answers_;
  Simulator simulator_;
  double now_s_ = 0;
  std::size_t arrived_ = 0;
  std::int64_t free_pages_;
  std::deque<Sequence> waiting_;
  std::vector<Sequence> running_;
  std::deque<double> in_flight_;  // When each batch under way will end.

  // These are of the batch that is being formed.
  Batch batch_;
  int budget_ = 0;
  std::vector<std::size_t> yielding_;  // These running requests get a token from it.
};

}  // namespace

BatchTimes::BatchTimes(const Pass& pass, int sequences, int context, int measured_batch,
                       bool is_one_pass)
    : is_one_pass_(is_one_pass), lengths_(sizes_to(std::max(context, sequences), 1)) {
  constexpr int dense_batches = 8;
  for (const int length : lengths_) prompts_.push_back(pass(Workload::prefill(length)));
  const std::set<int> contexts{1, std::max(context / 16, 1), std::max(context / 4, 1), context};
  contexts_.assign(contexts.begin(), contexts.end());
  const std::vector<int> batches = sizes_to(sequences, dense_batches);
  decodes_.resize(sequences);
  for (const int tokens : contexts_) {
    std::vector<Times> by_batch;
    by_batch.reserve(batches.size());
    for (const int batch : batches) by_batch.push_back(pass(Workload::decode(batch, tokens)));
    for (int batch = 1; batch <= sequences; ++batch) {
      Times& times = decodes_[batch - 1].emplace_back(prompts_.front().size());
      Times least(times.size());
      add_between(batches, by_batch, batch, 1, 1, times);
      if (batch > measured_batch) add_between(lengths_, prompts_, batch, 1, 1, least);
      for (std::size_t i = 0; i < times.size(); ++i) times[i] = std::max(times[i], least[i]);
    }
  }
}

void BatchTimes::fill(const Batch& batch, const Calibration& calibration,
                      std::vector<double>& seconds) const {
  std::ranges::fill(seconds, 0);
  const int users = std::max(batch.decodes, 1);
  if (is_one_pass_ || batch.decodes > 0)
    add_between(contexts_, decodes_[users - 1], std::max(batch.contexts / users, 1.0),
                Calibration::factor_at(calibration.decode, users), 1, seconds);
  for (const auto& [first, end] : batch.chunks) {
    const double factor = Calibration::factor_at(calibration.prefill, end);
    add_between(lengths_, prompts_, end, factor, 1, seconds);
    if (is_one_pass_ || first > 0)
      add_between(lengths_, prompts_, std::max(first, 1), -factor, -1, seconds);
  }
}

std::vector<Answer> serve(const Server& server, const std::vector<Request>& requests) {
  return Batcher(server, requests).run();
}

}  // namespace shardprof
