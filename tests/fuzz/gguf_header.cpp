#include "worker/runtimes/llama_cpp/gguf_header.hpp"

#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  llama::GgufHeader header = llama::GgufHeader::read(file_with(input));
  for (const std::string& key : header.keys()) {
    header.count(key);
    require(header.text(key).size() + header.entries(key).size() < input.size());
  }
  for (const llama::GgufTensor& tensor : header.tensors) require(!tensor.sizes.empty());
}
