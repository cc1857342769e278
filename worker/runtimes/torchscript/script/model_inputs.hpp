// The arguments of a module's `forward`: from the layer before, from a file, or generated.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <string>
#include <torch/csrc/jit/api/module.h>
#include <vector>

#include "common/tensors.hpp"

namespace shardprof {

/// The arguments of a method, after `self`, for what the layer before returned: its items in
/// order, or by name from a dict, or the value as a whole where the method takes that.
std::vector<c10::IValue> bind_arguments(const c10::FunctionSchema& method,
                                        const c10::IValue& value);

/// The arguments of a module's `forward`, from a file or generated. It does not keep the module.
class ModelInputs {
 public:
  /// Takes `file` if it is not empty, else `asked`, else `declared`, which is what the exporter or
  /// a manifest says. What they leave open is taken from `declared`, from how the module uses each
  /// argument, and from `model_dtype`.
  ModelInputs(const torch::jit::Module& module, const std::string& file,
              const std::vector<TensorSpec>& asked, const std::vector<TensorSpec>& declared,
              const std::string& model_dtype);

  /// The tensors among the arguments; empty if nothing says what they are.
  const std::vector<TensorSpec>& specs() const { return specs_; }
  /// 0 for generated inputs.
  std::int64_t file_batch_size() const { return file_batch_size_; }
  /// What the user should know of how the file was read.
  const std::vector<std::string>& notes() const { return notes_; }

  /// New values on every call, with the same contents. A file's samples repeat to fill the batch.
  std::vector<c10::IValue> at(std::int64_t batch_size) const;

 private:
  void read(const std::string& file, c10::ArrayRef<c10::Argument> parameters,
            const std::vector<TensorSpec>& known);

  /// The tensors, in the order of `specs`, as `forward` takes them.
  std::vector<c10::IValue> as_arguments(std::vector<c10::IValue> values) const;

  std::vector<TensorSpec> specs_;
  bool is_dict_ = false;  // the one argument holds them, under their names
  std::vector<c10::IValue> from_file_;
  std::int64_t file_batch_size_ = 0;
  std::vector<std::string> notes_;
};

}  // namespace shardprof
