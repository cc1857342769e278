// Weights that a layer's file refers to and does not hold. docs/formats.md describes a reference.
//
// Nothing here starts a thread, as it runs while a layer's memory is being measured.
#pragma once

#include <ATen/core/Tensor.h>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

struct Reference {
  std::string text;
  at::ScalarType type = at::kFloat;
  Shape sizes;
  std::uint64_t seed = 0;
  double mean = 0;
  double deviation = 0;
  /// The files and keys of the checkpoint's tensors that make it up. With none it is seeded.
  std::vector<std::pair<std::string, std::string>> pieces;
  bool is_trained = false;

  std::int64_t elements() const;
  std::uint64_t bytes() const { return elements() * at::elementSize(type); }
};

/// Empty for a tensor that is a weight itself.
std::optional<Reference> reference_in(const at::Tensor& tensor);
at::Tensor tensor_for(const Reference& reference);

/// Fills a contiguous tensor with values that follow from the seed alone, on any machine.
void fill_seeded(const at::Tensor& tensor, const Reference& reference);

/// The safetensors files that the references of one file are to.
class Checkpoint {
 public:
  /// Throws unless the checkpoint has all that they need.
  Checkpoint(const std::filesystem::path& referring_file, const std::vector<Reference>& references);

  /// Converts from the type that is stored.
  at::Tensor read(const Reference& reference) const;

  struct Stored {
    at::ScalarType type = at::kFloat;
    std::uint64_t offset_bytes = 0;
    std::int64_t elements = 0;
  };

 private:
  std::filesystem::path folder_;
  std::map<std::pair<std::string, std::string>, Stored> stored_;
};

}  // namespace shardprof
