#pragma once

#include "common/messages.hpp"

namespace shardprof {

msg::Inspected inspect(const msg::Inspect& request, Segment inputs);

}  // namespace shardprof
