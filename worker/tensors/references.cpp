#include "worker/tensors/references.hpp"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>
#include <cstring>
#include <fcntl.h>
#include <nlohmann/json.hpp>
#include <numbers>
#include <random>
#include <set>
#include <span>
#include <sys/mman.h>

#include "common/manifest.hpp"
#include "common/os.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view reference_mark = "shardprof weight ";

template <typename Work>
void with_floating_type(at::ScalarType type, const Work& work) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, type, "weight",
                                  [&] { work(scalar_t{}); });
}

/// All in one call, which is quicker than one by one. A kernel before 5.14 leaves them for later.
void take_page_faults(const at::Tensor& tensor) {
  constexpr int populate_for_writing = 23;  // MADV_POPULATE_WRITE, which older headers lack
  const std::size_t page = ::getpagesize();
  void* start = tensor.data_ptr();
  std::size_t bytes = tensor.nbytes();
  if (std::align(page, page, start, bytes) != nullptr)
    ::madvise(start, bytes / page * page, populate_for_writing);
}

class ShardFile {
 public:
  explicit ShardFile(const fs::path& path) : fd_(::open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
    name_ = fs::weakly_canonical(path.parent_path()) / path.filename();
    if (!fd_) throw os_error("cannot read the weights in " + name_);
  }

  void read(std::uint64_t offset, void* into, std::size_t bytes) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::pread(fd_.get(), static_cast<char*>(into) + done, bytes - done,
                                    static_cast<off_t>(offset + done));
      if (count < 0) throw os_error("cannot read the weights in " + name_);
      if (count == 0) throw damaged();
      done += count;
    }
  }

  /// The file is the length of a JSON header, the header, and the tensors' bytes.
  std::map<std::string, Checkpoint::Stored> find(const std::set<std::string>& keys) const {
    static const std::map<std::string, at::ScalarType> types{
        {"F16", at::kHalf}, {"BF16", at::kBFloat16}, {"F32", at::kFloat}, {"F64", at::kDouble}};
    const auto size = static_cast<std::uint64_t>(::lseek(fd_.get(), 0, SEEK_END));
    std::uint64_t length = 0;
    read(0, &length, sizeof length);
    if (length > size) throw damaged();
    std::string text(length, ' ');
    read(sizeof length, text.data(), length);
    const auto is_wanted = [&](int depth, nlohmann::json::parse_event_t event, auto& parsed) {
      return depth != 1 || event != nlohmann::json::parse_event_t::key || keys.contains(parsed);
    };
    std::map<std::string, Checkpoint::Stored> found;
    try {
      const nlohmann::json header = nlohmann::json::parse(text, is_wanted);
      for (const std::string& key : keys) {
        if (!header.contains(key) || !types.contains(header[key].at("dtype"))) {
          throw Error(name_ + " has no floating-point tensor " + key + "; check its index file");
        }
        const at::ScalarType type = types.at(header[key]["dtype"]);
        const auto [begin, end] =
            header[key].at("data_offsets").get<std::array<std::uint64_t, 2>>();
        if (begin > end || end > size - sizeof length - length) throw damaged();
        found[key] = {type, sizeof length + length + begin,
                      static_cast<std::int64_t>((end - begin) / at::elementSize(type))};
      }
    } catch (const nlohmann::json::exception&) {
      throw damaged();
    }
    return found;
  }

 private:
  Error damaged() const {
    return Error{name_ + " is truncated or damaged; download or save it again"};
  }

  UniqueFd fd_;
  std::string name_;
};

template <typename From, typename To>
void read_converted(const ShardFile& file, std::uint64_t offset, std::span<To> into) {
  if constexpr (std::is_same_v<From, To>) {
    file.read(offset, into.data(), into.size_bytes());
  } else {
    constexpr std::size_t at_once = 1 << 16;
    std::vector<From> stored;
    for (std::size_t done = 0; done < into.size(); done += at_once) {
      stored.resize(std::min(at_once, into.size() - done));
      file.read(offset + done * sizeof(From), stored.data(), stored.size() * sizeof(From));
      std::ranges::transform(stored, &into[done], [](From value) {
        return To(static_cast<at::opmath_type<From>>(value));
      });
    }
  }
}

}  // namespace

std::int64_t Reference::elements() const { return c10::multiply_integers(sizes); }

std::optional<Reference> reference_in(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.scalar_type() != at::kByte || tensor.layout() != at::kStrided ||
      tensor.dim() != 1 || !tensor.is_contiguous()) {
    return std::nullopt;
  }
  const std::string_view text(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  if (!text.starts_with(reference_mark)) return std::nullopt;
  const nlohmann::json json = nlohmann::json::parse(text.substr(reference_mark.size()));
  return Reference{.text = std::string(text),
                   .type = parse_dtype(json.at("dtype")),
                   .sizes = json.at("shape"),
                   .seed = json.at("seed"),
                   .mean = json.at("mean"),
                   .deviation = json.at("deviation"),
                   .pieces = json.at("pieces"),
                   .is_trained = json.value("trained", false)};
}

at::Tensor tensor_for(const Reference& reference) {
  at::Tensor tensor = at::empty({std::ssize(reference.text)}, at::kByte);
  std::memcpy(tensor.data_ptr(), reference.text.data(), reference.text.size());
  return tensor;
}

// Drawing each value would take a large layer many seconds, so runs are copied from a table.
void fill_seeded(const at::Tensor& tensor, const Reference& reference) {
  constexpr std::size_t run = 4093;  // a prime, so that runs do not line up with rows
  constexpr std::size_t starts = 1 << 15;
  const std::size_t count = tensor.numel();
  std::mt19937_64 random(reference.seed);
  // Uniform, as the standard leaves the values of its distributions open.
  const auto draw = [&] {
    const double unit = static_cast<double>(random() >> 11) * 0x1p-52 - 1;
    return static_cast<float>(reference.mean + unit * std::numbers::sqrt3 * reference.deviation);
  };
  with_floating_type(tensor.scalar_type(), [&]<typename Value>(Value /*type*/) {
    auto* values = tensor.mutable_data_ptr<Value>();
    const std::size_t drawn = std::min(count, starts + run);
    std::generate_n(values, drawn, draw);
    for (std::size_t done = drawn; done < count; done += run) {
      std::copy_n(values + random() % starts, std::min(run, count - done), values + done);
    }
  });
}

Checkpoint::Checkpoint(const fs::path& referring_file, const std::vector<Reference>& references)
    : folder_(referring_file.parent_path() / checkpoint_link_name) {
  std::map<std::string, std::set<std::string>> keys;
  for (const Reference& reference : references) {
    for (const auto& [file, key] : reference.pieces) keys[file].insert(key);
  }
  for (const auto& [file, wanted] : keys) {
    for (const auto& [key, stored] : ShardFile(folder_ / file).find(wanted))
      stored_[{file, key}] = stored;
  }
  for (const Reference& reference : references) {
    std::int64_t elements = 0;
    for (const auto& piece : reference.pieces) elements += stored_.at(piece).elements;
    if (reference.pieces.empty() || elements == reference.elements()) continue;
    const auto& [file, key] = reference.pieces.front();
    throw Error(c10::str(file, " has the wrong shape for ", key, ", which is to be ",
                         to_string(reference.sizes), "; correct the model's config.json"));
  }
}

at::Tensor Checkpoint::read(const Reference& reference) const {
  at::Tensor tensor = at::empty(reference.sizes, reference.type);
  take_page_faults(tensor);
  if (reference.pieces.empty()) fill_seeded(tensor, reference);
  std::int64_t done = 0;
  for (const auto& piece : reference.pieces) {
    const Stored& stored = stored_.at(piece);
    const ShardFile file(folder_ / piece.first);
    with_floating_type(stored.type, [&]<typename From>(From /*type*/) {
      with_floating_type(reference.type, [&]<typename To>(To /*type*/) {
        read_converted<From>(file, stored.offset_bytes,
                             std::span(tensor.mutable_data_ptr<To>() + done, stored.elements));
      });
    });
    done += stored.elements;
  }
  return tensor;
}

}  // namespace shardprof
