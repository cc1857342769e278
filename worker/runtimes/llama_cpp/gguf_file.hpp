// A GGUF file as a list of layers, and smaller models that are made of it.
#pragma once

#include "worker/runtimes/llama_cpp/context.hpp"
#include "worker/runtimes/llama_cpp/gguf_header.hpp"

namespace shardprof::llama {

/// A file with no name, which goes with its last descriptor or mapping.
struct ScratchFile {
  UniqueFd fd;
  std::string path() const { return "/proc/self/fd/" + std::to_string(fd.get()); }
};

class GgufFile {
 public:
  /// Of a split model, any of its files. Throws if one is missing or damaged.
  explicit GgufFile(const std::filesystem::path& path);

  /// That which llama.cpp must be given.
  std::string path() const { return parts_.front().path; }
  int blocks() const;
  /// Some models end with blocks for drafting tokens, which llama.cpp counts but does not run.
  int running_blocks() const;
  /// Otherwise some blocks read the cache of others, and no smaller model can be made.
  bool has_own_caches() const { return blocks_with_caches() == blocks(); }
  /// Whether `copy_header` has written it. The models that are made of it get seeded weights.
  bool is_header_only() const;
  Manifest describe() const;

  /// The copy is one file. It has holes for the weights, and no tokenizer, so it loads at once.
  void copy_header(const std::filesystem::path& output) const;
  ScratchFile with_all_blocks(const std::filesystem::path& folder) const;
  /// The same model with only those blocks, by index.
  ScratchFile with_blocks(const std::vector<int>& indices,
                          const std::filesystem::path& folder) const;
  /// With no values, and next to no vocabulary: so the head needs no room of its own.
  ScratchFile outline(int vocabulary) const;

 private:
  struct Part {
    std::filesystem::path path;
    GgufHeader header;
    UniqueFd fd;
  };
  struct Tensor : GgufTensor {
    std::size_t part = 0;
    std::optional<int> block;
  };

  void open(const std::filesystem::path& path);
  const GgufHeader& header() const { return parts_.front().header; }
  /// Of one of the architecture's own keys.
  std::string key(const std::string& name) const;
  /// Returns the keys that have a number for each block.
  std::vector<std::string> keys_by_block() const;
  /// Judges by the header, since llama.cpp fails on most such files, and blames something else.
  void refuse_other_kinds() const;
  void refuse_if_truncated() const;
  /// The blocks before the first that reads another one's KV cache.
  int blocks_with_caches() const;
  std::string hash() const;
  /// Of the architecture's own keys, such as the number of experts that a token uses.
  std::string metadata_hash() const;
  void describe_cache(const Model& model, LayerInfo& block) const;
  void describe_weights(int index, const std::set<std::string>& ignored, LayerInfo& block) const;
  GgufHeader header_for_one_file() const;
  GgufHeader header_without_tokenizer(int vocabulary) const;
  /// Each of the header's tensors gets the values of its source.
  ScratchFile write_model(GgufHeader header, const std::vector<const Tensor*>& sources,
                          const std::filesystem::path& folder) const;
  void read(const Tensor& tensor, std::uint64_t from_bytes, std::span<char> into) const;

  std::vector<Part> parts_;
  std::map<std::string, Tensor> tensors_;
};

}  // namespace shardprof::llama
