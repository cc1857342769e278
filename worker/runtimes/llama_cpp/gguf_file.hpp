// A GGUF file as a list of layers, and smaller models that are made of it. ggml reads and writes.
#pragma once

#include <filesystem>
#include <ggml-cpp.h>

#include "worker/runtimes/llama_cpp/model.hpp"

namespace shardprof::llama {

/// A file with no name, which goes with its last descriptor or mapping.
struct ScratchFile {
  UniqueFd fd;
  std::string path() const { return "/proc/self/fd/" + std::to_string(fd.get()); }
};

class GgufFile {
 public:
  /// Of a split model, any of its files. Throws if one is missing or truncated.
  explicit GgufFile(const std::filesystem::path& path);

  /// That which llama.cpp must be given.
  std::string path() const { return parts_.front().path; }
  int blocks() const;
  /// Some models end with blocks for drafting tokens, which llama.cpp counts but does not run.
  int running_blocks() const;
  Manifest describe() const;

  /// The same model with only those blocks, by index.
  ScratchFile with_blocks(const std::vector<int>& indices,
                          const std::filesystem::path& folder) const;
  /// With no values, and next to no vocabulary: so the head needs no room of its own.
  ScratchFile outline(int vocabulary) const;

 private:
  struct Part {
    std::filesystem::path path;
    gguf_context_ptr header;
    ggml_context_ptr tensors;
    UniqueFd fd;
  };
  struct Tensor {
    ggml_tensor described{};
    std::size_t part = 0;
    std::uint64_t offset_bytes = 0;
    std::optional<int> block;
  };

  void open(const std::filesystem::path& path);
  const gguf_context* header() const { return parts_.front().header.get(); }
  /// Of one of the architecture's own keys.
  std::string key(const std::string& name) const;
  std::int64_t count(const std::string& key) const;
  /// Empty if the file has no such text.
  std::string text(const std::string& key) const;
  /// Judges by the header, since llama.cpp fails on most such files, and blames something else.
  void refuse_other_kinds() const;
  /// The blocks before the first that reads another one's KV cache.
  int blocks_with_caches() const;
  std::string hash() const;
  /// Of the architecture's own keys, such as the number of experts that a token uses.
  std::string metadata_hash() const;
  void describe_block(int index, const llama_model& model, LayerInfo& layer) const;
  gguf_context_ptr header_for_one_file() const;
  void read(const Tensor& tensor, std::uint64_t from_bytes, std::span<char> into) const;

  std::vector<Part> parts_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace shardprof::llama
