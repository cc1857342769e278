#pragma once

#include "common/error.hpp"

namespace shardprof {

/// A worker threw, crashed, was killed or hung.
class WorkerFailure : public Error {
 public:
  using Error::Error;
};

/// The primed process did, which ends every worker that it forked.
class PrimedFailure : public WorkerFailure {
 public:
  using WorkerFailure::WorkerFailure;
};

/// The worker was refused memory, on the host or on its device.
class OutOfMemory : public WorkerFailure {
 public:
  using WorkerFailure::WorkerFailure;
};

}  // namespace shardprof
