// How a profile of training was taken.
#pragma once

#include <string>

#include "common/fields.hpp"
#include "common/workload.hpp"

namespace shardprof {

struct Training {
  std::string optimizer = "adamw";

  Workload workload(std::int64_t batch) const {
    return {.kind = Workload::Kind::train,
            .batch = batch,
            .optimizer = optimizer == "sgd" ? Optimizer::sgd : Optimizer::adamw};
  }

  static constexpr auto fields() {
    return std::tuple{field::required("optimizer", &Training::optimizer).one_of("adamw sgd")};
  }
};

inline std::string to_string(const Training& training) {
  return "training with " + training.optimizer;
}

}  // namespace shardprof
