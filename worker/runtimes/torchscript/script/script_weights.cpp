#include "worker/runtimes/torchscript/script/script_weights.hpp"

#include <ATen/ops/empty.h>
#include <caffe2/serialize/file_adapter.h>
#include <caffe2/serialize/inline_container.h>
#include <fcntl.h>
#include <fstream>
#include <set>
#include <sys/mman.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickler.h>

#include "common/manifest.hpp"
#include "common/os.hpp"
#include "worker/runtimes/torchscript/script/flat_model.hpp"

namespace shardprof {
namespace {

namespace serialize = caffe2::serialize;

/// A smaller archive is simply read.
constexpr std::uint64_t least_mapped_archive_bytes = 256'000'000;
constexpr std::uint64_t least_shared_bytes = 1 << 16;

/// The owner of a storage's memory, where that is not the allocator.
struct Backing {
  enum class Kind { own, stand_in, file };
  Kind kind = Kind::own;
  std::optional<Reference> reference;
  std::shared_ptr<void> memory;

  static void destroy(void* backing) { delete static_cast<Backing*>(backing); }
  static c10::DataPtr at(void* data, Backing backing) {
    return {data, new Backing(std::move(backing)), destroy, c10::kCPU};
  }
  /// Null for an ordinary tensor.
  static const Backing* of(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.has_storage()) return nullptr;
    return tensor.storage().data_ptr().cast_context<Backing>(destroy);
  }
};

/// Private to this process. With no descriptor, it is zeros.
std::shared_ptr<void> map_memory(std::size_t bytes, int protection, int fd) {
  const int flags = MAP_PRIVATE | MAP_NORESERVE | (fd < 0 ? MAP_ANONYMOUS : 0);
  void* start = ::mmap(nullptr, std::max<std::size_t>(bytes, 1), protection, flags, fd, 0);
  if (start == MAP_FAILED) throw os_error("cannot map the model's weights");
  return {start, [bytes](void* mapped) { ::munmap(mapped, std::max<std::size_t>(bytes, 1)); }};
}

std::shared_ptr<void> memory_of(const at::Tensor& tensor) {
  return {tensor.data_ptr(), [tensor](void* /*data*/) {}};
}

at::Tensor backed_tensor(void* data, Backing backing) {
  const Reference reference = backing.reference.value();
  const c10::Storage storage({}, reference.bytes(), Backing::at(data, std::move(backing)));
  return at::empty({0}, reference.type).set_(storage, 0, reference.sizes);
}

/// Its pages are read from the file again when they are next used.
void release_pages(const at::Tensor& tensor) {
  const Backing* backing = Backing::of(tensor);
  if (backing == nullptr || backing->kind != Backing::Kind::file) return;
  auto* data = static_cast<char*>(tensor.storage().mutable_data());
  const std::size_t into_page = reinterpret_cast<std::uintptr_t>(data) % ::getpagesize();
  ::madvise(data - into_page, into_page + tensor.storage().nbytes(), MADV_DONTNEED);
}

struct Slot {
  c10::intrusive_ptr<c10::ivalue::Object> holder;
  std::size_t index = 0;
  at::Tensor tensor;

  void set(const at::Tensor& other) const { holder->setSlot(index, other); }
};

std::vector<Slot> tensor_slots(const jit::Module& module) {
  std::vector<Slot> slots;
  for (const jit::Module& part : module.modules()) {
    const std::vector<c10::IValue>& values = part._ivalue()->slots();
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (values[i].isTensor()) slots.push_back({part._ivalue(), i, values[i].toTensor()});
    }
  }
  return slots;
}

// Leaving an archive's weights in its file

/// Gives LibTorch all of an archive but its large tensors, and notes where it wanted those.
class SkippingReader final : public serialize::ReadAdapterInterface {
 public:
  explicit SkippingReader(const std::string& path) : file_(path) {
    serialize::PyTorchStreamReader archive(path);
    for (const std::string& record : archive.getAllRecords()) {
      const std::size_t bytes = archive.getRecordSize(record);
      if (record.starts_with("data/") && bytes >= least_shared_bytes)
        large_.emplace(archive.getRecordOffset(record), bytes);
    }
  }

  std::size_t size() const override { return file_.size(); }
  std::size_t read(std::uint64_t offset, void* into, std::size_t bytes,
                   const char* what) const override {
    if (!large_.contains({offset, bytes})) return file_.read(offset, into, bytes, what);
    skipped_.emplace(into, offset);
    return bytes;
  }

  const std::multimap<const void*, std::uint64_t>& skipped() const { return skipped_; }

 private:
  serialize::FileAdapter file_;
  std::set<std::pair<std::uint64_t, std::size_t>> large_;
  mutable std::multimap<const void*, std::uint64_t> skipped_;
};

/// Empty for a model that needs values in order to load, as one with packed weights does.
std::optional<jit::Module> load_mapped(const std::string& path, jit::ExtraFilesMap& extra) {
  const auto reader = std::make_shared<SkippingReader>(path);
  jit::Module module;
  try {
    module = jit::load(reader, c10::Device(c10::kCPU), extra);
  } catch (const std::exception&) {
    return std::nullopt;
  }
  const UniqueFd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  const std::shared_ptr<void> memory =
      map_memory(reader->size(), PROT_READ | PROT_WRITE, file.get());
  std::size_t found = 0;
  for (const Slot& slot : tensor_slots(module)) {
    if (slot.holder->type()->findMethod("__setstate__") != nullptr) return std::nullopt;
    if (!slot.tensor.defined() || !slot.tensor.has_storage()) continue;
    const auto skipped = reader->skipped().find(slot.tensor.storage().data());
    if (skipped == reader->skipped().end()) continue;
    // Only a parameter can be trusted not to change, so that its pages can be let go.
    const auto kind =
        slot.holder->type()->is_parameter(slot.index) ? Backing::Kind::file : Backing::Kind::own;
    slot.tensor.storage().set_data_ptr_noswap(
        Backing::at(static_cast<char*>(memory.get()) + skipped->second, {kind, {}, memory}));
    ++found;
  }
  return found == reader->skipped().size() ? std::optional(module) : std::nullopt;
}

// Filling references in

class StandIns {
 public:
  explicit StandIns(const std::vector<Reference>& references) {
    for (const Reference& reference : references) {
      Pool& pool = pools_[kind_of(reference)];
      pool.largest = std::max(pool.largest, reference.elements());
    }
  }

  /// The same values whichever others there are, so that a layer computes what the model does.
  at::Tensor give(const Reference& reference) {
    Pool& pool = pools_.at(kind_of(reference));
    if (!pool.values.defined()) {
      pool.values = at::empty({pool.largest + step * places}, reference.type);
      fill_seeded(pool.values, {.mean = reference.mean, .deviation = reference.deviation});
    }
    const at::Tensor own = pool.values.slice(0, step * static_cast<int>(reference.seed % places));
    return backed_tensor(own.data_ptr(), {Backing::Kind::stand_in, reference, memory_of(own)});
  }

 private:
  /// Weights start at so many places in a pool, so many elements apart.
  static constexpr std::int64_t places = 1021;
  static constexpr std::int64_t step = 64;

  struct Pool {
    std::int64_t largest = 0;
    at::Tensor values;
  };
  using Kind = std::tuple<at::ScalarType, double, double>;
  static Kind kind_of(const Reference& reference) {
    return {reference.type, reference.mean, reference.deviation};
  }

  std::map<Kind, Pool> pools_;
};

void fill_references(const jit::Module& module, const std::string& path, Weights weights) {
  std::vector<Reference> references;
  std::map<std::string, std::vector<Slot>> slots;  // a tied weight has several
  for (const Slot& slot : tensor_slots(module)) {
    const std::optional<Reference> reference = reference_in(slot.tensor);
    if (!reference) continue;
    if (!slots.contains(reference->text)) references.push_back(*reference);
    slots[reference->text].push_back(slot);
  }
  const bool reads = weights == Weights::loaded || weights == Weights::borrowed;
  const Checkpoint checkpoint(path, reads ? references : std::vector<Reference>());
  StandIns stand_ins(references);
  const auto make = [&](const Reference& reference) {
    if (weights == Weights::loaded) return checkpoint.read(reference);
    if (weights == Weights::stand_ins && reference.bytes() >= least_shared_bytes)
      return stand_ins.give(reference);
    Reference seeded = reference;
    if (!reads) seeded.pieces.clear();
    const std::shared_ptr<void> memory = weights == Weights::unread
                                             ? map_memory(reference.bytes(), PROT_READ, -1)
                                             : memory_of(checkpoint.read(seeded));
    return backed_tensor(memory.get(), {Backing::Kind::own, reference, memory});
  };
  for (const Reference& reference : references) {
    const at::Tensor weight = make(reference).set_requires_grad(reference.is_trained);
    for (const Slot& slot : slots[reference.text]) slot.set(weight);
  }
}

/// Hides a failed write from LibTorch, which would meet it again in a destructor and abort.
class QuietFile : public std::filebuf {
 public:
  explicit QuietFile(std::string path) : path_(std::move(path)) {
    if (open(path_, std::ios::out | std::ios::binary) == nullptr) error_ = errno;
  }

  void finish() {
    if (error_ == 0 && close() != nullptr) return;
    if (error_ != 0) errno = error_;
    throw os_error("cannot write " + path_);
  }

 protected:
  std::streamsize xsputn(const char* data, std::streamsize size) override {
    if (error_ == 0 && std::filebuf::xsputn(data, size) != size) error_ = errno;
    return size;
  }

 private:
  std::string path_;
  int error_ = 0;
};

// Running

struct UsedWeights : at::ObserverContext {
  std::vector<at::Tensor> tensors;
};

std::unique_ptr<at::ObserverContext> note_weights(const at::RecordFunction& call) {
  auto used = std::make_unique<UsedWeights>();
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor() && Backing::of(input.toTensor()) != nullptr)
      used->tensors.push_back(input.toTensor());
  }
  return used;
}

void release_weights(const at::RecordFunction& /*call*/, at::ObserverContext* context) {
  std::ranges::for_each(dynamic_cast<UsedWeights&>(*context).tensors, release_pages);
}

/// Every call passes it, and no product uses it.
constexpr c10::DispatchKey before_kernels = c10::DispatchKey::BackendSelect;

/// Multiplies by a stand-in as if its first rows repeated. Every element of the input still counts.
void folded_product(const c10::OperatorHandle& product, c10::DispatchKeySet keys,
                    jit::Stack* stack) {
  constexpr std::int64_t least_rows = 64;
  const std::size_t skipped = product.schema().name() == "aten::addmm" ? 1 : 0;
  c10::IValue* factors = &jit::peek(*stack, skipped, product.schema().arguments().size());
  const at::Tensor weight = factors[1].toTensor();
  const Backing* backing = Backing::of(weight);
  if (backing != nullptr && backing->kind == Backing::Kind::stand_in) {
    const std::int64_t rows = weight.size(-2);
    std::int64_t kept = std::min(least_rows, rows);
    while (rows % kept != 0) kept = std::min(kept + 8, rows);
    factors[0] = factors[0].toTensor().unflatten(-1, {rows / kept, kept}).sum(-2);
    factors[1] = weight.narrow(-2, 0, kept);
  }
  product.redispatchBoxed(keys.remove(before_kernels), stack);
}

}  // namespace

jit::Module load_with(Weights weights, const std::string& path, jit::ExtraFilesMap& extra) {
  std::optional<jit::Module> module;
  if (weights != Weights::loaded && std::filesystem::file_size(path) >= least_mapped_archive_bytes)
    module = load_mapped(path, extra);
  if (!module) module = jit::load(path, c10::Device(c10::kCPU), extra);
  fill_references(*module, path, weights);
  return *module;
}

std::vector<Reference> references_of(const jit::Module& module) {
  std::vector<Reference> references;
  std::set<const Backing*> seen;
  for (const Slot& slot : tensor_slots(module)) {
    const Backing* backing = Backing::of(slot.tensor);
    if (backing != nullptr && backing->reference && seen.insert(backing).second)
      references.push_back(*backing->reference);
  }
  return references;
}

void save_script(const jit::Module& module, const jit::ExtraFilesMap& records,
                 const std::string& path) {
  const std::vector<Slot> slots = tensor_slots(module);
  for (const Slot& slot : slots) {
    const Backing* backing = Backing::of(slot.tensor);
    if (backing != nullptr && backing->reference) slot.set(tensor_for(*backing->reference));
  }
  QuietFile file(path);
  std::ostream stream(&file);
  module.save(stream, records);
  file.finish();
  for (const Slot& slot : slots) {
    slot.set(slot.tensor);
    release_pages(slot.tensor);
  }
}

void embed_weights(const std::string& path, const std::string& output) {
  jit::ExtraFilesMap none;
  const jit::Module module = load_with(Weights::unread, path, none);
  const Checkpoint checkpoint(path, references_of(module));
  std::string pickle;
  jit::Pickler pickler([&](const char* bytes, std::size_t count) { pickle.append(bytes, count); });
  pickler.protocol();
  pickler.pushIValue(module._ivalue());
  pickler.stop();

  QuietFile file(output);
  serialize::PyTorchStreamReader reader(path);
  serialize::PyTorchStreamWriter writer([&](const void* bytes, std::size_t count) {
    return file.sputn(static_cast<const char*>(bytes), static_cast<std::streamsize>(count));
  });
  writer.setMinVersion(reader.version());
  std::size_t number = 0;
  for (const at::Tensor& held : pickler.tensorData()) {
    const Backing* backing = Backing::of(held);
    const at::Tensor weight =
        backing != nullptr && backing->reference ? checkpoint.read(*backing->reference) : held;
    writer.writeRecord(c10::str("data/", number++), weight.storage().data(),
                       weight.storage().nbytes());
  }
  writer.writeRecord("data.pkl", pickle.data(), pickle.size());
  for (const std::string& record : reader.getAllRecords()) {
    if (record.ends_with(references_record) ||
        !(record.starts_with("code/") || record.starts_with("constants") ||
          record.starts_with("extra/"))) {
      continue;
    }
    const auto [bytes, count] = reader.getRecord(record);
    writer.writeRecord(record, bytes.get(), count, /*compress=*/record.starts_with("code/"));
  }
  writer.writeEndOfFile();
  file.finish();
}

LightRuns::LightRuns()
    : callback_(at::addThreadLocalCallback(at::RecordFunctionCallback(note_weights, release_weights)
                                               .needsInputs(true)
                                               .scopes({at::RecordScope::FUNCTION}))),
      products_(torch::Library::IMPL, "aten", before_kernels, __FILE__, __LINE__) {
  for (const char* product : {"mm", "mm.out", "addmm", "bmm", "_grouped_mm"}) {
    products_.impl(product, torch::CppFunction::makeFromBoxedFunction<folded_product>());
  }
}

}  // namespace shardprof
