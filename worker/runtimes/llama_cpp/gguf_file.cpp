#include "worker/runtimes/llama_cpp/gguf_file.hpp"

#include <fcntl.h>
#include <numeric>
#include <regex>
#include <sys/mman.h>

#include "common/hasher.hpp"
#include "common/llama_log.hpp"
#include "common/text.hpp"
#include "worker/runtimes/llama_cpp/seeded_weights.hpp"

namespace shardprof::llama {
namespace {

namespace fs = std::filesystem;

constexpr const char* embedding_name = "token_embd.weight";
constexpr const char* drafting_key = "nextn_predict_layers";
/// A copy of a header has the hash of the original's keys under this one.
constexpr const char* copied_key = "shardprof.config_hash";
constexpr const char* diffusion_model = "a diffusion model";

std::string without_block(const std::string& name) { return name.substr(name.find('.', 4)); }

std::optional<int> block_of(const std::string& name) {
  static const std::regex pattern(R"(^blk\.(\d{1,9})\.)");
  std::smatch found;
  return std::regex_search(name, found, pattern) ? std::optional(std::stoi(found[1]))
                                                 : std::nullopt;
}

std::string shape_text(const GgufTensor& tensor) {
  Shape sizes = tensor.sizes;
  sizes.resize(4, 1);
  return to_string(sizes);
}

std::string type_name(const GgufTensor& tensor) {
  return api::ggml_type_name(static_cast<int>(tensor.type));
}

void write_at(const ScratchFile& file, std::uint64_t offset, std::span<const char> bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const ssize_t count = ::pwrite(file.fd.get(), &bytes[done], bytes.size() - done,
                                   static_cast<off_t>(offset + done));
    if (count < 0) throw os_error("cannot write a part of the model");
    done += count;
  }
}

/// The tensors are holes until they are written.
void write_header(GgufHeader& header, const ScratchFile& file) {
  write_at(file, 0, header.lay_out());
  const GgufTensor& last = header.tensors.back();
  const std::uint64_t end = header.data_offset_bytes + last.offset_bytes + last.bytes();
  if (::ftruncate(file.fd.get(), static_cast<off_t>(end)) != 0)
    throw os_error("cannot write a part of the model");
}

/// Returns "Q4_K_M" for a log that has "file type = Q4_K - Medium".
std::string quantisation_in(const std::string& log) {
  std::smatch found;
  if (!std::regex_search(log, found, std::regex(R"(file type +=.* ([A-Z]+\d\w*)(?: - ([SML]))?)")))
    return "unknown";
  return found[1].str() + (found[2].matched ? "_" + found[2].str() : "");
}

/// Builds differ in what they leave in the file, above all in the blocks for drafting.
std::set<std::string> ignored_tensors_in(const std::string& log) {
  const std::regex pattern(R"(model has unused tensor (\S+))");
  return {std::sregex_token_iterator(log.begin(), log.end(), pattern, 1), {}};
}

Error does_not_generate(const std::string& path, const std::string& kind) {
  return Error(path + " is " + kind +
               ", which does not generate token by token; give the GGUF file of a decoder");
}

void refuse_unless_decoder(const Model& model, const std::string& path) {
  if (api::llama_model_is_diffusion(model.get())) throw does_not_generate(path, diffusion_model);
  if (!api::llama_model_has_decoder(model.get()) || api::llama_model_has_encoder(model.get()))
    throw does_not_generate(path, "a model with an encoder");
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
  const std::string whole = subject() = path;
  if (std::regex_match(whole, named, std::regex(R"((.*)-\d{5}(-of-(\d{5})\.gguf))"))) {
    for (int index = 1; index <= std::max(std::stoi(named[3]), 1); ++index) {
      const std::string number = std::to_string(100'000 + index).substr(1);
      const std::string name = named[1].str().append("-").append(number).append(named[2]);
      if (!fs::exists(name))
        throw Error(name + " is missing; put all the files of a split model in one folder");
      open(name);
    }
  } else {
    open(path);
  }
  if (const std::int64_t files = header().count("split.count"); files > std::ssize(parts_)) {
    throw Error(whole + " is one of " + std::to_string(files) +
                " files; give them their names again, as in NAME-00001-of-00002.gguf");
  }
}

void GgufFile::open(const fs::path& path) {
  Part part{path, GgufHeader::read(path), UniqueFd(::open(path.c_str(), O_RDONLY | O_CLOEXEC))};
  for (const GgufTensor& tensor : part.header.tensors)
    tensors_[tensor.name] = {tensor, parts_.size(), block_of(tensor.name)};
  parts_.push_back(std::move(part));
}

void GgufFile::refuse_if_truncated() const {
  for (const auto& [name, tensor] : tensors_) {
    const auto& [file, own, fd] = parts_[tensor.part];
    if (own.data_offset_bytes + tensor.offset_bytes + tensor.bytes() <= fs::file_size(file))
      continue;
    throw Error(file.string() + " is truncated: it ends before its tensor " + valid_utf8(name) +
                " does; download it again");
  }
}

std::string GgufFile::key(const std::string& name) const {
  const std::string architecture = header().text("general.architecture");
  if (architecture.empty()) throw Error(path() + " names no architecture, so it is not a model");
  return architecture + "." + name;
}

std::vector<std::string> GgufFile::keys_by_block() const {
  std::vector<std::string> keys = header().keys();
  std::erase_if(keys, [&](const std::string& name) {
    return !name.starts_with(key("")) || name.ends_with("sections") ||
           std::ssize(header().entries(name)) != blocks();
  });
  return keys;
}

void GgufFile::refuse_other_kinds() const {
  const std::string type = header().text("general.type");
  const std::string architecture = header().text("general.architecture");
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
    throw companion(header().text("tokenizer.ggml.model").empty()
                        ? "only a header, with no weights"
                        : "only a vocabulary, with no weights");
  }

  if (architecture == "wavtokenizer-dec") throw does_not_generate(path(), "a vocoder");
  if (is_among(architecture, {"dream", "llada", "llada-moe", "rnd1"}))
    throw does_not_generate(path(), diffusion_model);
  constexpr int pooling_to_rank = 4;
  const std::int64_t pooling = header().count(key("pooling_type"));
  if (pooling == pooling_to_rank || tensors_.contains("cls.output.weight"))
    throw does_not_generate(path(), "a reranker or classifier");
  const std::string causal = key("attention.causal");
  const bool looks_ahead = header().has(causal) && header().count(causal) == 0;
  const bool pools = pooling > 0 && pooling < pooling_to_rank;
  // Both keys are optional, so the architectures that only ever embed are known by their names.
  if (pools || looks_ahead || architecture == "t5encoder" ||
      std::regex_search(architecture, std::regex("bert|embed"))) {
    throw does_not_generate(path(), "an embedding model");
  }
}

bool GgufFile::is_header_only() const { return header().has(copied_key); }

int GgufFile::blocks() const { return static_cast<int>(header().count(key("block_count"))); }

int GgufFile::running_blocks() const {
  return blocks() - static_cast<int>(header().count(key(drafting_key)));
}

int GgufFile::blocks_with_caches() const {
  // llama.cpp has this number in its code, and ignores the file's key.
  constexpr int of_gemma3n = 20;
  if (header().text("general.architecture") == "gemma3n") return std::min(blocks(), of_gemma3n);
  return blocks() - static_cast<int>(header().count(key("attention.shared_kv_layers")));
}

void GgufFile::read(const Tensor& tensor, std::uint64_t from_bytes, std::span<char> into) const {
  const Part& part = parts_[tensor.part];
  if (::pread(part.fd.get(), into.data(), into.size(),
              static_cast<off_t>(part.header.data_offset_bytes + tensor.offset_bytes +
                                 from_bytes)) != std::ssize(into)) {
    throw os_error("cannot read " + part.path.string());
  }
}

/// Of the start of each tensor, as all of a large file would take minutes.
std::string GgufFile::hash() const {
  constexpr std::size_t sample_bytes = 4096;
  Hasher hasher;
  for (const auto& [name, tensor] : tensors_) {
    std::string sample(std::min<std::uint64_t>(tensor.bytes(), sample_bytes), ' ');
    read(tensor, 0, sample);
    hasher.add(name + shape_text(tensor) + type_name(tensor));
    hasher.add(sample);
  }
  return hasher.hex();
}

std::string GgufFile::metadata_hash() const {
  if (is_header_only()) return header().text(copied_key);
  GgufHeader copy = header_for_one_file();
  for (const std::string& name : header().keys()) {
    if (!name.starts_with(key(""))) copy.erase(name);
  }
  return hash_of(copy.lay_out());
}

// The worker will see the true size. This one only decides how many blocks are loaded at once.
void GgufFile::describe_cache(const Model& model, LayerInfo& block) const {
  constexpr int whole_blocks = 256;  // Every quantised type divides so many values.
  const std::int64_t stated = header().count(key("attention.key_length"));
  const std::int64_t head_size = stated > 0 ? stated
                                            : api::llama_model_n_embd(model.get()) /
                                                  std::max(api::llama_model_n_head(model.get()), 1);
  for (const std::string& name : {settings().cache_type_k, settings().cache_type_v}) {
    const std::int64_t bytes =
        api::llama_model_n_head_kv(model.get()) * head_size *
        static_cast<int>(api::ggml_row_size(cache_type(name), whole_blocks)) / whole_blocks;
    block.cache->tensors.push_back(
        {.dtype = "torch.uint8", .dims = {Dim::batch(), {1, Workload::Axis::context}, {bytes}}});
  }
}

void GgufFile::describe_weights(int index, const std::set<std::string>& ignored,
                                LayerInfo& block) const {
  // These are the tensors that llama.cpp's --n-cpu-moe moves.
  static const std::regex expert(R"(\.(ffn_(up|down|gate|gate_up)_(ch|)exps))");
  std::string shape = std::to_string(block.cache->window);
  for (const std::string& name : keys_by_block()) shape += header().entries(name)[index];
  // The last block computes only the tokens that get logits.
  std::string types = index + 1 == running_blocks() ? "last" : "";
  Experts experts{std::max<std::int64_t>(header().count(key("expert_count")), 1),
                  std::max<std::int64_t>(header().count(key("expert_used_count")), 1)};
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.block != index || ignored.contains(name)) continue;
    shape += without_block(name) + shape_text(tensor);
    types += type_name(tensor);
    block.weights_bytes += tensor.bytes();
    if (std::smatch found; std::regex_search(name, found, expert))
      experts.tensors[found[1]] += tensor.bytes();
  }
  if (!experts.tensors.empty()) block.experts = std::move(experts);
  block.shape = hash_of(shape + block.kind);
  block.work = hash_of(block.shape + types);
}

Manifest GgufFile::describe() const {
  refuse_other_kinds();
  const Log log;
  std::optional<Model> loaded;
  try {
    loaded.emplace(path(), all_on(nullptr), Weights::absent);
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("file bounds") != std::string_view::npos)
      refuse_if_truncated();
    throw;
  }
  const Model& model = *loaded;
  refuse_unless_decoder(model, path());
  const std::vector<LoggedLayer> logged = logged_layers(log.text());
  if (std::ssize(logged) <= running_blocks())
    throw Error("this llama.cpp cannot be measured, as it does not log where its layers are");
  const std::set<std::string> ignored = ignored_tensors_in(log.text());
  const int vocabulary = model.vocabulary();
  const Dim tokens{1, Workload::Axis::tokens};
  const TensorSpec hidden{
      "hidden", "torch.float32", {Dim::batch(), tokens, {api::llama_model_n_embd(model.get())}}};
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
  std::uint64_t parameters = 0;
  for (const auto& [name, tensor] : tensors_) {
    if (ignored.contains(name)) continue;
    parameters += std::reduce(tensor.sizes.begin(), tensor.sizes.end(), 1L, std::multiplies());
    if (tensor.block) continue;
    LayerInfo& layer = name.starts_with("output") ? head : embedding;
    layer.weights_bytes += tensor.bytes();
    layer.work += name + shape_text(tensor) + type_name(tensor);
  }
  if (!tensors_.contains("output.weight") && tensors_.contains(embedding_name)) {
    const std::uint64_t bytes = tensors_.at(embedding_name).bytes();
    head.weights_bytes += bytes;
    head.work += embedding.work;
    head.shared_weights = embedding.shared_weights = {{embedding_name, bytes}};
  }

  Manifest manifest{.config_hash = metadata_hash(),
                    .types = {"torch.float32"},
                    .layers = {embedding},
                    .decoder = Decoder{api::llama_model_n_ctx_train(model.get())},
                    .gguf = Gguf{{},
                                 quantisation_in(log.text()),
                                 hash(),
                                 header().text("general.architecture"),
                                 parameters,
                                 is_header_only()}};
  for (int index = 0; index < blocks(); ++index) {
    const bool runs = index < running_blocks();
    LayerInfo& layer = manifest.layers.emplace_back(
        layer_named("blk." + std::to_string(index), runs ? "block" : "other"));
    if (runs && logged[index].has_window) layer.cache->window = api::llama_model_n_swa(model.get());
    if (runs) describe_cache(model, layer);
    describe_weights(index, ignored, layer);
  }
  manifest.layers.push_back(head);
  if (!has_own_caches()) note_shared_caches(manifest.layers, blocks_with_caches());
  for (const Part& part : parts_) manifest.gguf->files.push_back(part.path.filename());
  return manifest;
}

GgufHeader GgufFile::header_for_one_file() const {
  GgufHeader copy = header();
  copy.tensors.clear();
  for (const char* name : {"split.no", "split.count", "split.tensors.count", "general.alignment"})
    copy.erase(name);
  return copy;
}

GgufHeader GgufFile::header_without_tokenizer(int vocabulary) const {
  GgufHeader copy = header_for_one_file();
  for (const std::string& name : header().keys()) {
    if (name.starts_with("tokenizer.")) copy.erase(name);
  }
  copy.set_text("tokenizer.ggml.model", "none");
  copy.set_count(key("vocab_size"), vocabulary);
  for (const auto& [name, tensor] : tensors_)
    copy.tensors.push_back({name, tensor.sizes, tensor.type});
  return copy;
}

void GgufFile::copy_header(const fs::path& output) const {
  const Manifest manifest = describe();
  GgufHeader copy = header_without_tokenizer(static_cast<int>(manifest.layers[0].inputs[0].limit));
  copy.set_text(copied_key, manifest.config_hash);
  const ScratchFile file{UniqueFd(::creat(output.c_str(), S_IRUSR | S_IWUSR))};
  if (!file.fd) throw os_error("cannot write " + output.string());
  write_header(copy, file);
}

ScratchFile GgufFile::with_all_blocks(const fs::path& folder) const {
  GgufHeader copy = header_for_one_file();
  std::vector<const Tensor*> sources;
  for (const auto& [name, tensor] : tensors_) {
    copy.tensors.push_back({name, tensor.sizes, tensor.type});
    sources.push_back(&tensor);
  }
  return write_model(std::move(copy), sources, folder);
}

ScratchFile GgufFile::with_blocks(const std::vector<int>& indices, const fs::path& folder) const {
  GgufHeader copy = header_for_one_file();
  copy.set_count(key("block_count"), indices.size());
  copy.erase(key(drafting_key));
  // Without this key llama.cpp knows DeepSeek-V2-Lite only by its depth, which the copy lacks.
  if (copy.has(key("attention.kv_lora_rank")) && !copy.has(key("attention.q_lora_rank")))
    copy.set_count(key("attention.q_lora_rank"), 0);
  for (const std::string& name : keys_by_block()) {
    const std::vector<std::string> all = header().entries(name);
    std::vector<std::string> kept(indices.size());
    std::ranges::transform(indices, kept.begin(), [&](int index) { return all.at(index); });
    copy.set_entries(name, kept);
  }
  std::vector<const Tensor*> sources;
  const auto add = [&](const Tensor& tensor, const std::string& name) {
    copy.tensors.push_back({name, tensor.sizes, tensor.type});
    sources.push_back(&tensor);
  };
  for (const auto& [name, tensor] : tensors_) {
    if (!tensor.block) add(tensor, name);
    for (std::size_t place = 0; place < indices.size(); ++place) {
      if (tensor.block == indices[place])
        add(tensor, "blk." + std::to_string(place) + without_block(name));
    }
  }
  return write_model(std::move(copy), sources, folder);
}

ScratchFile GgufFile::write_model(GgufHeader header, const std::vector<const Tensor*>& sources,
                                  const fs::path& folder) const {
  std::string name = folder / "part-XXXXXX";
  ScratchFile file{UniqueFd(::mkostemp(name.data(), O_CLOEXEC))};
  if (!file.fd) throw os_error("cannot write in " + folder.string());
  ::unlink(name.c_str());
  write_header(header, file);
  SeededWeights seeded(std::max<std::int64_t>(header.count(key("expert_count")), 1));
  std::vector<char> buffer(1 << 20);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const std::span<const char> values =
        is_header_only() ? seeded.pattern_for(*sources[i]) : buffer;
    const std::size_t bytes = sources[i]->bytes();
    for (std::size_t done = 0; done < bytes; done += values.size()) {
      const std::size_t count = std::min(values.size(), bytes - done);
      if (!is_header_only()) read(*sources[i], done, std::span(buffer).first(count));
      write_at(file, header.data_offset_bytes + header.tensors[i].offset_bytes + done,
               values.first(count));
    }
  }
  ::fdatasync(file.fd.get());  // or the kernel would write it out during the passes
  return file;
}

ScratchFile GgufFile::outline(int vocabulary) const {
  GgufHeader copy = header_without_tokenizer(1);
  for (auto& [name, sizes, type, offset_bytes] : copy.tensors) {
    std::int64_t& last = sizes.back();
    const bool has_tokens = name.find("token") != std::string::npos ||
                            name.find("shared_head_head") != std::string::npos ||
                            name.starts_with("output.");
    if (has_tokens && last == vocabulary) last = 1;
  }
  ScratchFile file{UniqueFd(::memfd_create("outline", MFD_CLOEXEC))};
  write_header(copy, file);
  return file;
}

}  // namespace shardprof::llama
