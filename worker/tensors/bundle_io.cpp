#include "worker/tensors/bundle_io.hpp"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <algorithm>
#include <c10/core/CPUAllocator.h>
#include <cstring>
#include <list>
#include <map>
#include <set>
#include <torch/csrc/jit/serialization/pickle.h>

#include "common/error.hpp"
#include "worker/tensors/values.hpp"

namespace shardprof {
namespace {

// That of LibTorch's allocator. Kernels are slower, and may round differently, without it.
constexpr std::uint64_t alignment = 64;

/// The bytes of one storage that its tensors reach.
struct Source {
  const char* data = nullptr;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// Gathers tensors by storage, then lays the storages out in one segment.
class Packer {
 public:
  void add(const at::Tensor& tensor) {
    TensorLayout& entry = layout_.table.emplace_back();
    entry.storage = sources_.size();
    entry.wants_gradient = tensor.requires_grad();
    if (tensor.is_mkldnn()) {
      entry.mkldnn = true;
      add_strided(held_.emplace_back(tensor.to_dense()), entry);
    } else if (tensor.layout() != at::kStrided || tensor.is_quantized()) {
      entry.pickled = true;
      const std::vector<char>& pickle = pickles_.emplace_back(torch::jit::pickle_save(tensor));
      sources_.push_back({pickle.data(), 0, pickle.size()});
    } else {
      add_strided(held_.emplace_back(tensor.resolve_conj().resolve_neg()), entry);
    }
  }

  BundleLayout pack(const std::vector<char>& structure, std::vector<TensorInfo> tensors,
                    const WritePieces& write) && {
    layout_.structure.assign(structure.begin(), structure.end());
    layout_.tensors = std::move(tensors);
    std::uint64_t size = 0;
    for (const Source& source : sources_) {
      layout_.storages.push_back({size, source.end - source.begin});
      size += (source.end - source.begin + alignment - 1) / alignment * alignment;
    }
    for (TensorLayout& entry : layout_.table) {
      if (entry.pickled) continue;
      const std::uint64_t skipped = sources_[entry.storage].begin;
      entry.offset_elements -=
          static_cast<std::int64_t>(skipped / c10::elementSize(parse_dtype(entry.dtype)));
    }
    std::vector<Segment::Piece> pieces;
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      const auto [offset, count] = layout_.storages[i];
      pieces.push_back(
          {offset, std::as_bytes(std::span(sources_[i].data + sources_[i].begin, count))});
    }
    write(size, pieces);
    return std::move(layout_);
  }

 private:
  void add_strided(const at::Tensor& tensor, TensorLayout& entry) {
    entry.dtype = dtype_name(tensor.scalar_type());
    entry.sizes = tensor.sizes().vec();
    entry.strides = tensor.strides().vec();
    if (tensor.numel() == 0) {
      sources_.emplace_back();
      return;
    }
    entry.offset_elements = tensor.storage_offset();
    const std::uint64_t first = tensor.storage_offset() * tensor.itemsize();
    const Source reach{static_cast<const char*>(tensor.storage().data()),
                       first / alignment * alignment,
                       first + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                                tensor.itemsize())};
    const auto [known, is_new] = source_of_.emplace(reach.data, sources_.size());
    if (is_new) sources_.push_back(reach);
    entry.storage = known->second;
    Source& source = sources_[entry.storage];
    source.begin = std::min(source.begin, reach.begin);
    source.end = std::max(source.end, reach.end);
  }

  BundleLayout layout_;
  std::vector<Source> sources_;
  std::map<const char*, std::size_t> source_of_;
  std::vector<at::Tensor> held_;
  std::list<std::vector<char>> pickles_;
};

Error outside_memory() { return Error{"a tensor lies outside its shared memory"}; }

c10::Storage wrap(const StorageLayout& layout, std::span<std::byte> segment) {
  if (layout.size_bytes > segment.size() ||
      layout.offset_bytes > segment.size() - layout.size_bytes) {
    throw outside_memory();
  }
  return {c10::Storage::use_byte_size_t(), layout.size_bytes,
          c10::DataPtr(segment.data() + layout.offset_bytes, c10::kCPU), c10::GetCPUAllocator(),
          /*resizable=*/true};
}

at::Tensor wrap(const TensorLayout& layout, const c10::Storage& storage) {
  if (layout.pickled) {
    const char* first = static_cast<const char*>(storage.data());
    return torch::jit::pickle_load({first, first + storage.nbytes()}).toTensor();
  }
  at::Tensor tensor = at::empty({0}, parse_dtype(layout.dtype));
  if (at::detail::computeStorageNbytes(layout.sizes, layout.strides, tensor.itemsize(),
                                       layout.offset_elements) > storage.nbytes()) {
    throw outside_memory();
  }
  tensor.set_(storage, layout.offset_elements, layout.sizes, layout.strides);
  if (layout.wants_gradient) tensor.set_requires_grad(true);
  return layout.mkldnn ? tensor.to_mkldnn() : tensor;
}

}  // namespace

BundleLayout pack_bundle(const c10::IValue& value, const WritePieces& write) {
  value.visit([](const c10::IValue& part) {
    if (part.isObject() || part.isEnum()) {
      throw Error("it returns a " + part.type()->repr_str() +
                  ", which cannot pass to another process; return tensors, numbers, tuples, "
                  "lists or dicts");
    }
    return false;
  });
  std::vector<at::Tensor> table;
  const std::vector<char> structure = torch::jit::pickle(value, &table);
  Packer packer;
  for (const at::Tensor& tensor : table) packer.add(tensor);
  return std::move(packer).pack(structure, describe_tensors(value), write);
}

c10::IValue unpack_bundle(const BundleLayout& layout, std::span<std::byte> memory) {
  std::vector<c10::Storage> storages;
  storages.reserve(layout.storages.size());
  for (const StorageLayout& storage : layout.storages) storages.push_back(wrap(storage, memory));
  std::vector<at::Tensor> table;
  table.reserve(layout.table.size());
  for (const TensorLayout& tensor : layout.table) {
    table.push_back(wrap(tensor, storages.at(tensor.storage)));
  }
  return torch::jit::unpickle(reinterpret_cast<const char*>(layout.structure.data()),
                              layout.structure.size(), torch::jit::TypeResolver(), table);
}

Bundle publish_bundle(const c10::IValue& value) {
  std::optional<Segment> segment;
  BundleLayout layout = pack_bundle(value, [&](std::size_t size, const auto& pieces) {
    segment = Segment::publish(size, pieces);
  });
  return {std::move(layout), std::move(*segment)};
}

BundleReader::BundleReader(Bundle bundle)
    : layout_(std::move(bundle.layout)),
      original_(bundle.segment.map_read_only()),
      working_(bundle.segment.map_copy_on_write()) {}

c10::IValue BundleReader::fresh_value() {
  // Comparing first keeps the pages that no layer writes to shared.
  constexpr std::size_t chunk = 1 << 16;
  const std::span<std::byte> original = original_.bytes();
  const std::span<std::byte> working = working_.bytes();
  for (std::size_t at = 0; at < original.size(); at += chunk) {
    const std::size_t count = std::min(chunk, original.size() - at);
    if (std::memcmp(&working[at], &original[at], count) != 0) {
      std::memcpy(&working[at], &original[at], count);
    }
  }

  // Built anew, since a layer may also change a tensor's shape or a list's items in place.
  c10::IValue value = unpack_bundle(layout_, working);
  std::set<const c10::StorageImpl*> seen;
  for (const at::Tensor& tensor : tensors_in(value)) {
    if (!tensor.has_storage() || !seen.insert(tensor.storage().unsafeGetStorageImpl()).second)
      continue;
    given_.emplace_back(tensor.storage().getWeakStorageImpl(), tensor.storage().nbytes());
  }
  return value;
}

std::uint64_t BundleReader::retained_bytes() {
  std::erase_if(given_, [](const auto& storage) { return storage.first.expired(); });
  std::uint64_t bytes = 0;
  for (const auto& [storage, size] : given_) bytes += size;
  return bytes;
}

void BundleReader::unshare() { std::ranges::copy(original_.bytes(), working_.bytes().begin()); }

}  // namespace shardprof
