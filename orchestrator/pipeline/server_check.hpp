// `verify --server`: sends a plan's requests to the user's running server, and can calibrate the
// simulator against it. python/shardprof_export/client.py does the talking.
#pragma once

#include "orchestrator/pipeline/verify.hpp"

namespace shardprof {

struct ServerRequest {
  std::string url;
  std::string calibrate;     // This file gets the calibration.
  std::optional<int> count;  // So many requests are sent at the rate.
  double timeout_s = 300;    // It is the longest that the server may stay silent.
};

struct ServerVerdict {
  std::string heading;
  std::string server;  // It is named as in a calibration.
  std::string times_of;
  double rate = 0;
  int count = 0;
  Figures predicted;
  Figures measured;
};

ServerVerdict verify_server(VerifyRequest request, const ServerRequest& asked, Console& console);

}  // namespace shardprof
