#include "orchestrator/plan/server/requests.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  const RequestList list = parse_requests(input);
  for (const Request& one : list.arriving(1, 2 * list.requests.size()))
    require(one.arrival_s >= 0 && one.prompt >= 1 && one.gen >= 1 &&
            one.prompt + one.gen <= list.longest);
}
