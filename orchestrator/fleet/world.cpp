#include "orchestrator/fleet/world.hpp"

#include <array>
#include <limits>
#include <mpi.h>
#include <vector>

#include "common/error.hpp"
#include "common/text.hpp"

namespace shardprof::fleet {

struct Transfer::State {
  MPI_Request request = MPI_REQUEST_NULL;
  Buffer buffer;
};

namespace {

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw Error(std::string("a transfer between hosts failed: ") + text.data());
}

template <typename Start>
Transfer begin(Start start, int peer, Tag tag, Buffer buffer) {
  if (buffer.bytes.size() > std::numeric_limits<int>::max()) {
    throw Error("MPI cannot send more than 2 GiB of tensors at once; lower -b");
  }
  auto state = std::make_unique<Transfer::State>(MPI_REQUEST_NULL, std::move(buffer));
  const std::span<std::byte> bytes = state->buffer.bytes;
  check(start(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, static_cast<int>(tag),
              MPI_COMM_WORLD, &state->request));
  return Transfer(std::move(state));
}

Buffer owning(std::vector<std::byte> bytes) {
  const auto owner = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  return {*owner, owner};
}

}  // namespace

Buffer Buffer::of_size(std::size_t size) { return owning(std::vector<std::byte>(size)); }

Buffer Buffer::copy_of(std::span<const std::byte> bytes) {
  return owning({bytes.begin(), bytes.end()});
}

Transfer::Transfer(std::unique_ptr<State> state) : state_(std::move(state)) {}

Transfer::Transfer(Transfer&&) noexcept = default;

Transfer::~Transfer() {
  if (state_ && state_->request != MPI_REQUEST_NULL) std::ignore = state_.release();
}

bool Transfer::is_done() {
  int done = 0;
  check(MPI_Test(&state_->request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

World::World() {
  check(MPI_Init(nullptr, nullptr));
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
}

Transfer World::send(int to, Tag tag, Buffer buffer) const {
  return begin(MPI_Isend, to, tag, std::move(buffer));
}

Transfer World::hand(int to, Tag tag, Buffer buffer) const {
  return begin(MPI_Issend, to, tag, std::move(buffer));
}

Transfer World::receive(int from, Tag tag, Buffer buffer) const {
  return begin(MPI_Irecv, from, tag, std::move(buffer));
}

std::optional<World::Arrival> World::peek(int from, Tag tag) const {
  int found = 0;
  MPI_Status status{};
  // Open MPI looks for a match before it reads the network, so only a second look is up to date.
  for (int look = 0; look < 2 && found == 0; ++look) {
    check(MPI_Iprobe(from == any_rank ? MPI_ANY_SOURCE : from, static_cast<int>(tag),
                     MPI_COMM_WORLD, &found, &status));
  }
  if (found == 0) return std::nullopt;
  int count = 0;
  check(MPI_Get_count(&status, MPI_BYTE, &count));
  return Arrival{status.MPI_SOURCE, static_cast<std::size_t>(count)};
}

void World::finish() const { MPI_Finalize(); }

std::string mpi_version() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  return trim(split(split(text.data(), '\n').front(), ',').front());
}

}  // namespace shardprof::fleet
