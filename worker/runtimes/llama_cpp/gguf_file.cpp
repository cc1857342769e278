#include "worker/runtimes/llama_cpp/gguf_file.hpp"

#include <fcntl.h>
#include <regex>
#include <sys/mman.h>

#include "common/hasher.hpp"
#include "common/text.hpp"

namespace shardprof::llama {
namespace {

namespace fs = std::filesystem;

constexpr const char* embedding_name = "token_embd.weight";
constexpr const char* drafting_key = "nextn_predict_layers";
constexpr const char* diffusion_model = "a diffusion model";

std::string without_block(const std::string& name) { return name.substr(name.find('.', 4)); }

std::string shape_text(const ggml_tensor& tensor) {
  return to_string(Shape(std::begin(tensor.ne), std::end(tensor.ne)));
}

/// Those with a number for each block, and the bytes of one.
std::map<int, std::size_t> keys_by_period(const gguf_context* header, int blocks) {
  static const std::map<gguf_type, std::size_t> sizes{
      {GGUF_TYPE_BOOL, 1}, {GGUF_TYPE_UINT32, 4}, {GGUF_TYPE_INT32, 4}, {GGUF_TYPE_FLOAT32, 4}};
  std::map<int, std::size_t> keys;
  for (int key = 0; key < gguf_get_n_kv(header); ++key) {
    if (gguf_get_kv_type(header, key) == GGUF_TYPE_ARRAY &&
        std::cmp_equal(gguf_get_arr_n(header, key), blocks) &&
        sizes.contains(gguf_get_arr_type(header, key)) &&
        !std::string_view(gguf_get_key(header, key)).ends_with("sections")) {
      keys[key] = sizes.at(gguf_get_arr_type(header, key));
    }
  }
  return keys;
}

std::string entry_of_block(const gguf_context* header, int key, std::size_t bytes, int block) {
  return {static_cast<const char*>(gguf_get_arr_data(header, key)) + bytes * block, bytes};
}

void write_at(const ScratchFile& file, std::uint64_t offset, std::span<const char> bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(file.fd.get(), &bytes[done], bytes.size() - done,
                                   static_cast<off_t>(offset + done));
    if (count < 0) throw os_error("cannot write a part of the model");
    done += count;
  }
}

/// Returns where the tensors start. They are holes until they are written.
std::uint64_t write_header(const gguf_context* header, const ScratchFile& file) {
  std::vector<char> bytes(gguf_get_meta_size(header));
  gguf_get_meta_data(header, bytes.data());
  write_at(file, 0, bytes);
  const std::int64_t last = gguf_get_n_tensors(header) - 1;
  const std::uint64_t end =
      bytes.size() + gguf_get_tensor_offset(header, last) + gguf_get_tensor_size(header, last);
  if (::ftruncate(file.fd.get(), static_cast<off_t>(end)) != 0)
    throw os_error("cannot write a part of the model");
  return bytes.size();
}

/// "Q4_K_M" of "llama 8B Q4_K - Medium".
std::string quantisation_of(const llama_model& model) {
  std::array<char, 256> text{};
  llama_model_desc(&model, text.data(), text.size());
  std::cmatch found;
  if (!std::regex_search(text.data(), found, std::regex(R"( ([A-Z]+\d\w*)(?: - ([SML]))?)")))
    return "unknown";
  return found[1].str() + (found[2].matched ? "_" + found[2].str() : "");
}

Error does_not_generate(const std::string& path, const std::string& kind) {
  return Error(path + " is " + kind +
               ", which does not generate token by token; give the GGUF file of a decoder");
}

void refuse_unless_decoder(const llama_model& model, const std::string& path) {
  if (llama_model_has_decoder(&model) && !llama_model_has_encoder(&model) &&
      !llama_model_is_diffusion(&model)) {
    return;
  }
  throw does_not_generate(
      path, llama_model_is_diffusion(&model) ? diffusion_model : "a model with an encoder");
}

/// The first `owners` blocks keep a cache. llama.cpp has a later block read that of the last of
/// them, or of the one before if the block has a window.
void note_shared_caches(std::vector<LayerInfo>& layers, int owners) {
  const int last_owner = owners + 1;  // The embedding is layer 1.
  int number = 0;
  for (LayerInfo& layer : layers) {
    const bool is_block = layer.kind == "block";
    layer.structure = Structure{.module = layer.name, .blocks = is_block ? 1 : 0};
    if (++number > last_owner && is_block)
      layer.structure->cache_of = last_owner - (layer.cache->window > 0 ? 1 : 0);
  }
}

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

}  // namespace

GgufFile::GgufFile(const fs::path& path) {
  std::smatch named;
  const std::string whole = path;
  if (std::regex_match(whole, named, std::regex(R"((.*)-\d{5}-of-(\d{5})\.gguf)"))) {
    for (int index = 0; index < std::max(std::stoi(named[2]), 1); ++index) {
      std::vector<char> name(whole.size() + 1);
      llama_split_path(name.data(), name.size(), named[1].str().c_str(), index,
                       std::stoi(named[2]));
      if (!fs::exists(name.data())) {
        throw Error(std::string(name.data()) +
                    " is missing; put all the files of a split model in one folder");
      }
      open(name.data());
    }
  } else {
    open(path);
  }
  if (const std::int64_t files = count("split.count"); files > std::ssize(parts_)) {
    throw Error(whole + " is one of " + std::to_string(files) +
                " files; give them their names again, as in NAME-00001-of-00002.gguf");
  }
}

void GgufFile::open(const fs::path& path) {
  Part part{.path = path, .fd = UniqueFd(::open(path.c_str(), O_RDONLY | O_CLOEXEC))};
  if (!part.fd) throw os_error("cannot read " + path.string());
  const Log log;
  ggml_context* tensors = nullptr;
  part.header.reset(gguf_init_from_file(path.c_str(), {.no_alloc = true, .ctx = &tensors}));
  if (!part.header) {
    throw Error(log.failure(path.string() + " is truncated, damaged or no GGUF file").what() +
                std::string("; download it again"));
  }
  part.tensors.reset(tensors);
  const gguf_context* own = part.header.get();
  const std::uint64_t size = fs::file_size(path);
  for (ggml_tensor* tensor = ggml_get_first_tensor(tensors); tensor != nullptr;
       tensor = ggml_get_next_tensor(tensors, tensor)) {
    const std::uint64_t offset = gguf_get_data_offset(own) +
                                 gguf_get_tensor_offset(own, gguf_find_tensor(own, tensor->name));
    if (offset + ggml_nbytes(tensor) > size) {
      throw Error(path.string() + " is truncated: it ends before its tensor " +
                  valid_utf8(tensor->name) + " does; download it again");
    }
    tensors_[tensor->name] = {*tensor, parts_.size(), offset, index_in(tensor->name, "blk.", ".")};
  }
  parts_.push_back(std::move(part));
}

std::string GgufFile::key(const std::string& name) const {
  const std::string architecture = text("general.architecture");
  if (architecture.empty()) throw Error(path() + " names no architecture, so it is not a model");
  return architecture + "." + name;
}

std::string GgufFile::text(const std::string& key) const {
  const std::int64_t id = gguf_find_key(header(), key.c_str());
  const bool is_text = id >= 0 && gguf_get_kv_type(header(), id) == GGUF_TYPE_STRING;
  return is_text ? gguf_get_val_str(header(), id) : "";
}

void GgufFile::refuse_other_kinds() const {
  const std::string type = text("general.type");
  const std::string architecture = text("general.architecture");
  const auto companion = [&](const std::string& kind) {
    return Error(path() + " is " + kind + "; give the GGUF file of the model that it belongs to");
  };
  if (type == "adapter") throw companion("a LoRA adapter");
  if (type == "imatrix") throw companion("an importance matrix for quantising");
  if (type == "mmproj" || architecture == "clip") throw companion("a projector of images or sound");
  if (architecture == "controlvector") throw companion("a control vector");
  if (is_among(architecture, {"eagle3", "dflash", "gemma4-assistant"}))
    throw companion("a draft model that cannot run alone");
  if (tensors_.empty()) {
    throw companion(text("tokenizer.ggml.model").empty() ? "only a header, with no weights"
                                                         : "only a vocabulary, with no weights");
  }

  if (architecture == "wavtokenizer-dec") throw does_not_generate(path(), "a vocoder");
  if (is_among(architecture, {"dream", "llada", "llada-moe", "rnd1"}))
    throw does_not_generate(path(), diffusion_model);
  const std::int64_t pooling = count(key("pooling_type"));
  if (pooling == LLAMA_POOLING_TYPE_RANK || tensors_.contains("cls.output.weight"))
    throw does_not_generate(path(), "a reranker or classifier");
  const std::int64_t causal = gguf_find_key(header(), key("attention.causal").c_str());
  const bool looks_ahead = causal >= 0 && gguf_get_kv_type(header(), causal) == GGUF_TYPE_BOOL &&
                           !gguf_get_val_bool(header(), causal);
  const bool pools = pooling > LLAMA_POOLING_TYPE_NONE && pooling < LLAMA_POOLING_TYPE_RANK;
  // Both keys are optional, so the architectures that only ever embed are known by their names.
  if (pools || looks_ahead || architecture == "t5encoder" ||
      std::regex_search(architecture, std::regex("bert|embed"))) {
    throw does_not_generate(path(), "an embedding model");
  }
}

std::int64_t GgufFile::count(const std::string& key) const {
  const std::int64_t id = gguf_find_key(header(), key.c_str());
  const gguf_type type = id < 0 ? GGUF_TYPE_COUNT : gguf_get_kv_type(header(), id);
  if (type == GGUF_TYPE_UINT16) return gguf_get_val_u16(header(), id);
  return type == GGUF_TYPE_UINT32 ? gguf_get_val_u32(header(), id) : 0;
}

int GgufFile::blocks() const { return static_cast<int>(count(key("block_count"))); }

int GgufFile::running_blocks() const {
  return blocks() - static_cast<int>(count(key(drafting_key)));
}

int GgufFile::blocks_with_caches() const {
  // llama.cpp has this number in its code, and ignores the file's key.
  constexpr int of_gemma3n = 20;
  if (text("general.architecture") == "gemma3n") return std::min(blocks(), of_gemma3n);
  return blocks() - static_cast<int>(count(key("attention.shared_kv_layers")));
}

void GgufFile::read(const Tensor& tensor, std::uint64_t from_bytes, std::span<char> into) const {
  const Part& part = parts_[tensor.part];
  if (::pread(part.fd.get(), into.data(), into.size(),
              static_cast<off_t>(tensor.offset_bytes + from_bytes)) != std::ssize(into)) {
    throw os_error("cannot read " + part.path.string());
  }
}

/// Of the start of each tensor, as all of a large file would take minutes.
std::string GgufFile::hash() const {
  constexpr std::size_t sample_bytes = 4096;
  Hasher hasher;
  for (const auto& [name, tensor] : tensors_) {
    std::string sample(std::min(ggml_nbytes(&tensor.described), sample_bytes), ' ');
    read(tensor, 0, sample);
    hasher.add(name + shape_text(tensor.described) + ggml_type_name(tensor.described.type));
    hasher.add(sample);
  }
  return hasher.hex();
}

std::string GgufFile::metadata_hash() const {
  const gguf_context_ptr copy = header_for_one_file();
  for (int id = 0; id < gguf_get_n_kv(header()); ++id) {
    const char* name = gguf_get_key(header(), id);
    if (!std::string_view(name).starts_with(key(""))) gguf_remove_key(copy.get(), name);
  }
  std::string bytes(gguf_get_meta_size(copy.get()), ' ');
  gguf_get_meta_data(copy.get(), bytes.data());
  return hash_of(bytes);
}

void GgufFile::describe_block(int index, const llama_model& model, LayerInfo& layer) const {
  // The worker will see the true size. This one only decides how many blocks are loaded at once.
  const std::int64_t head_size = count(key("attention.key_length"));
  const std::int64_t width =
      llama_model_n_head_kv(&model) *
      (head_size > 0 ? head_size
                     : llama_model_n_embd(&model) / std::max(llama_model_n_head(&model), 1));
  for (const std::string& name : {settings().cache_type_k, settings().cache_type_v}) {
    const ggml_type type = cache_type(name);
    const auto bytes =
        static_cast<std::int64_t>(width * ggml_type_size(type)) / ggml_blck_size(type);
    layer.cache->tensors.push_back(
        {.dtype = "torch.uint8", .dims = {Dim::batch(), {1, Workload::Axis::context}, {bytes}}});
  }
  std::string shape = std::to_string(layer.cache->window);
  for (const auto& [id, bytes] : keys_by_period(header(), blocks()))
    shape += entry_of_block(header(), id, bytes, index);
  // The last block computes only the tokens that get logits.
  std::string types = index + 1 == running_blocks() ? "last" : "";
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.block != index) continue;
    shape += without_block(name) + shape_text(tensor.described);
    types += ggml_type_name(tensor.described.type);
    layer.weights_bytes += ggml_nbytes(&tensor.described);
  }
  layer.shape = hash_of(shape);
  layer.work = hash_of(shape + types);
}

Manifest GgufFile::describe() const {
  refuse_other_kinds();
  const Log log;
  llama_model_ptr model;
  try {
    model = load_model(path(), {}, Weights::absent, log);
  } catch (const Error&) {
    throw log.failure("llama.cpp (ggml " SHARDPROF_GGML_VERSION ") cannot load " + path());
  }
  refuse_unless_decoder(*model, path());
  const int vocabulary = vocabulary_of(*model);
  const Dim tokens{1, Workload::Axis::tokens};
  const TensorSpec hidden{
      "hidden", "torch.float32", {Dim::batch(), tokens, {llama_model_n_embd(model.get())}}};
  const auto layer_named = [&](const std::string& name, const char* kind) {
    return LayerInfo{.file = fs::path(path()).filename(),
                     .name = name,
                     .kind = kind,
                     .inputs = {hidden},
                     .outputs = {hidden},
                     .cache = LayerCache{},
                     .work = kind};
  };
  LayerInfo embedding = layer_named("token_embd", "embedding");
  embedding.inputs = {{"input_ids", "torch.int64", {Dim::batch(), tokens}, vocabulary}};
  LayerInfo head = layer_named("output", "head");
  head.outputs = {{"logits", "torch.float32", {Dim::batch(), {vocabulary}}}};
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.block) continue;
    (name.starts_with("output") ? head : embedding).weights_bytes += ggml_nbytes(&tensor.described);
  }
  if (!tensors_.contains("output.weight") && tensors_.contains(embedding_name)) {
    const std::uint64_t bytes = ggml_nbytes(&tensors_.at(embedding_name).described);
    head.weights_bytes += bytes;
    head.shared_weights = embedding.shared_weights = {{embedding_name, bytes}};
  }

  Manifest manifest{.config_hash = metadata_hash(),
                    .types = {"torch.float32"},
                    .layers = {embedding},
                    .decoder = Decoder{llama_model_n_ctx_train(model.get())},
                    .gguf = Gguf{{}, quantisation_of(*model), hash()}};
  for (int index = 0; index < blocks(); ++index) {
    const bool runs = index < running_blocks();
    LayerInfo& layer = manifest.layers.emplace_back(
        layer_named("blk." + std::to_string(index), runs ? "block" : "other"));
    if (log.has_window(index)) layer.cache->window = llama_model_n_swa(model.get());
    if (runs) describe_block(index, *model, layer);
  }
  manifest.layers.push_back(head);
  if (blocks_with_caches() < blocks()) note_shared_caches(manifest.layers, blocks_with_caches());
  for (const Part& part : parts_) manifest.gguf->files.push_back(part.path.filename());
  return manifest;
}

gguf_context_ptr GgufFile::header_for_one_file() const {
  gguf_context_ptr copy(gguf_init_empty());
  gguf_set_kv(copy.get(), header());
  for (const char* name : {"split.no", "split.count", "split.tensors.count", "general.alignment"})
    gguf_remove_key(copy.get(), name);
  return copy;
}

ScratchFile GgufFile::with_blocks(const std::vector<int>& indices, const fs::path& folder) const {
  if (blocks_with_caches() < blocks()) {
    throw Error(
        "the model's blocks share their caches, so it can only be measured whole; give "
        "--no-distinct, and a --memory-budget that holds it");
  }
  const gguf_context_ptr copy = header_for_one_file();
  gguf_set_val_u32(copy.get(), key("block_count").c_str(), indices.size());
  gguf_remove_key(copy.get(), key(drafting_key).c_str());
  for (const auto& [id, bytes] : keys_by_period(header(), blocks())) {
    std::string entries;
    for (const int index : indices) entries += entry_of_block(header(), id, bytes, index);
    gguf_set_arr_data(copy.get(), gguf_get_key(header(), id), gguf_get_arr_type(header(), id),
                      entries.data(), indices.size());
  }
  std::vector<const Tensor*> sources;
  const auto add = [&](const Tensor& tensor, const std::string& name) {
    ggml_tensor renamed = tensor.described;
    gguf_add_tensor(copy.get(), ggml_set_name(&renamed, name.c_str()));
    sources.push_back(&tensor);
  };
  for (const auto& [name, tensor] : tensors_) {
    if (!tensor.block) add(tensor, name);
    for (std::size_t place = 0; place < indices.size(); ++place) {
      if (tensor.block == indices[place])
        add(tensor, "blk." + std::to_string(place) + without_block(name));
    }
  }

  std::string name = folder / "part-XXXXXX";
  ScratchFile file{UniqueFd(::mkostemp(name.data(), O_CLOEXEC))};
  if (!file.fd) throw os_error("cannot write in " + folder.string());
  ::unlink(name.c_str());
  const std::uint64_t start = write_header(copy.get(), file);
  std::vector<char> buffer(1 << 20);
  for (std::int64_t id = 0; id < std::ssize(sources); ++id) {
    const std::size_t bytes = ggml_nbytes(&sources[id]->described);
    for (std::size_t done = 0; done < bytes; done += buffer.size()) {
      const std::span piece = std::span(buffer).first(std::min(buffer.size(), bytes - done));
      read(*sources[id], done, piece);
      write_at(file, start + gguf_get_tensor_offset(copy.get(), id) + done, piece);
    }
  }
  ::fdatasync(file.fd.get());  // or the kernel would write it out during the passes
  return file;
}

ScratchFile GgufFile::outline(int vocabulary) const {
  const gguf_context_ptr copy = header_for_one_file();
  for (int id = 0; id < gguf_get_n_kv(header()); ++id) {
    const char* name = gguf_get_key(header(), id);
    if (std::string_view(name).starts_with("tokenizer.")) gguf_remove_key(copy.get(), name);
  }
  gguf_set_val_str(copy.get(), "tokenizer.ggml.model", "none");
  gguf_set_val_u32(copy.get(), key("vocab_size").c_str(), 1);
  const ggml_context_ptr shapes(
      ggml_init({.mem_size = tensors_.size() * ggml_tensor_overhead(), .no_alloc = true}));
  for (const auto& [name, tensor] : tensors_) {
    Shape sizes(std::begin(tensor.described.ne), std::end(tensor.described.ne));
    std::int64_t& last = sizes[ggml_n_dims(&tensor.described) - 1];
    const bool has_tokens = name.find("token") != std::string::npos ||
                            name.find("shared_head_head") != std::string::npos ||
                            name.starts_with("output.");
    if (has_tokens && last == vocabulary) last = 1;
    ggml_tensor* smaller =
        ggml_new_tensor(shapes.get(), tensor.described.type, GGML_MAX_DIMS, sizes.data());
    gguf_add_tensor(copy.get(), ggml_set_name(smaller, name.c_str()));
  }
  ScratchFile file{UniqueFd(::memfd_create("outline", MFD_CLOEXEC))};
  write_header(copy.get(), file);
  return file;
}

}  // namespace shardprof::llama
