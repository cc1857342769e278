#include "orchestrator/trace/span_sorter.hpp"

#include <fcntl.h>

#include <algorithm>
#include <queue>
#include <span>

#include "common/error.hpp"
#include "orchestrator/io/environment.hpp"
#include "orchestrator/io/files.hpp"

namespace shardprof {
namespace {

Error file_error() {
  return os_error("cannot use a temporary file; set TMPDIR to a folder with room for the events");
}

UniqueFd nameless_file() {
  const std::string folder = variable("TMPDIR");
  std::string path = fs::path(folder.empty() ? "/tmp" : folder) / "shardprof-XXXXXX";
  UniqueFd file(::mkostemp(path.data(), O_CLOEXEC));
  if (!file) throw file_error();
  ::unlink(path.c_str());
  return file;
}

/// With `pread` or `pwrite`.
template <typename Transfer>
void transfer_all(Transfer transfer, int fd, std::span<Span> spans, std::size_t first) {
  auto offset = static_cast<off_t>(first * sizeof(Span));
  for (auto rest = std::as_writable_bytes(spans); !rest.empty();) {
    const ssize_t count = transfer(fd, rest.data(), rest.size(), offset);
    if (count <= 0) throw file_error();
    offset += count;
    rest = rest.subspan(static_cast<std::size_t>(count));
  }
}

}  // namespace

void SpanSorter::add(const Span& span) {
  if (spans_.size() == most_in_memory_) spill();
  spans_.reserve(most_in_memory_);  // growing would hold it twice
  spans_.push_back(span);
}

void SpanSorter::spill() {
  if (!file_) file_ = nameless_file();
  std::ranges::sort(spans_, less_);
  const std::size_t first = runs_.empty() ? 0 : runs_.back().end;
  transfer_all(::pwrite, file_.get(), spans_, first);
  runs_.push_back({first, first + spans_.size()});
  spans_.clear();
}

bool SpanSorter::refill(Run& run) const {
  constexpr std::size_t most_read = 2048;
  if (!run.read.empty()) return true;
  run.read.resize(std::min(most_read, run.end - run.next));
  transfer_all(::pread, file_.get(), run.read, run.next);
  run.next += run.read.size();
  std::ranges::reverse(run.read);
  return !run.read.empty();
}

void SpanSorter::drain(const std::function<void(const Span&)>& take) {
  if (runs_.empty()) {
    std::ranges::sort(spans_, less_);
    std::ranges::for_each(std::exchange(spans_, {}), take);
    return;
  }
  spill();
  spans_ = std::vector<Span>();
  const auto later = [&](const Run* a, const Run* b) {
    return less_(b->read.back(), a->read.back());
  };
  std::priority_queue<Run*, std::vector<Run*>, decltype(later)> heads(later);
  for (Run& run : runs_) {
    if (refill(run)) heads.push(&run);
  }
  while (!heads.empty()) {
    Run* run = heads.top();
    heads.pop();
    take(run->read.back());
    run->read.pop_back();
    if (refill(*run)) heads.push(run);
  }
  file_.reset();
}

}  // namespace shardprof
