#include "common/shared_memory.hpp"

#include <boost/interprocess/mapped_region.hpp>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

namespace shardprof {
namespace {

namespace ipc = boost::interprocess;

constexpr int size_seals = F_SEAL_SEAL | F_SEAL_SHRINK | F_SEAL_GROW;
constexpr int all_seals = size_seals | F_SEAL_WRITE;

/// What mapped_region needs to know of a descriptor.
struct Mappable {
  int fd;
  ipc::mapping_handle_t get_mapping_handle() const { return {fd, false}; }
};

Mapping map(int fd, std::size_t size, ipc::mode_t mode) {
  // The kernel maps no empty range; an empty region stands for it.
  if (size == 0) return Mapping(std::make_shared<ipc::mapped_region>());
  try {
    return Mapping(std::make_shared<ipc::mapped_region>(Mappable{fd}, mode, 0, size));
  } catch (const ipc::interprocess_exception& error) {
    throw Error("cannot map " + std::to_string(size) + " bytes of shared memory: " + error.what());
  }
}

Error creation_error(std::size_t size) {
  return os_error("cannot create " + std::to_string(size) + " bytes of shared memory");
}

UniqueFd create_memory(std::size_t size) {
  UniqueFd fd(::memfd_create("shardprof", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!fd || ::fchmod(fd.get(), S_IRUSR | S_IWUSR) != 0 ||
      ::ftruncate(fd.get(), static_cast<off_t>(size)) != 0) {
    throw creation_error(size);
  }
  return fd;
}

void seal(const UniqueFd& fd, int seals) {
  if (::fcntl(fd.get(), F_ADD_SEALS, seals) != 0) throw os_error("cannot seal shared memory");
}

std::size_t sealed_size(const UniqueFd& fd, int needed_seals) {
  const int seals = ::fcntl(fd.get(), F_GET_SEALS);
  struct stat status{};
  if (seals < 0 || (seals & needed_seals) != needed_seals || ::fstat(fd.get(), &status) != 0) {
    throw Error("expected a sealed shared-memory segment from the other process");
  }
  return static_cast<std::size_t>(status.st_size);
}

}  // namespace

Mapping::Mapping(std::shared_ptr<ipc::mapped_region> region) : region_(std::move(region)) {}

std::span<std::byte> Mapping::bytes() const {
  return {static_cast<std::byte*>(region_->get_address()), region_->get_size()};
}

Segment Segment::publish(std::size_t size, const std::vector<Piece>& pieces) {
  UniqueFd fd = create_memory(size);
  // Through a mapping, each page would take a fault and be cleared first.
  for (auto [offset, rest] : pieces) {
    while (!rest.empty()) {
      const ssize_t written =
          ::pwrite(fd.get(), rest.data(), rest.size(), static_cast<off_t>(offset));
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) throw creation_error(size);
      offset += static_cast<std::size_t>(written);
      rest = rest.subspan(static_cast<std::size_t>(written));
    }
  }
  seal(fd, all_seals);
  return {std::move(fd), size};
}

Segment Segment::adopt(UniqueFd fd) {
  const std::size_t size = sealed_size(fd, all_seals);
  return {std::move(fd), size};
}

// A private mapping, because kernels before 6.7 refuse any shared one of a sealed memfd.
Mapping Segment::map_read_only() const { return map(fd(), size_, ipc::read_private); }

Mapping Segment::map_copy_on_write() const { return map(fd(), size_, ipc::copy_on_write); }

SharedBuffer::SharedBuffer(UniqueFd fd, std::size_t size)
    : fd_(std::move(fd)), mapping_(map(fd_.get(), size, ipc::read_write)) {}

SharedBuffer SharedBuffer::create(std::size_t size) {
  UniqueFd fd = create_memory(size);
  seal(fd, size_seals);
  return {std::move(fd), size};
}

SharedBuffer SharedBuffer::adopt(UniqueFd fd) {
  const std::size_t size = sealed_size(fd, size_seals);
  return {std::move(fd), size};
}

}  // namespace shardprof
