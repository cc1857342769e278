// The arguments of a model's first layer, from a file or generated.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>
#include <string>
#include <vector>

#include "common/messages.hpp"

namespace shardprof {

using Parameters = c10::ArrayRef<c10::Argument>;

/// Whether the first is a dict of tensors by their names.
bool takes_a_dict(Parameters parameters);
bool takes_tensor(const c10::Argument& parameter);

class ModelInputs {
 public:
  ModelInputs() = default;
  /// Takes `file` if it is not empty, else `specs`. What they leave open is taken from `known`,
  /// which describes the tensors among the parameters, and from `model_dtype`.
  ModelInputs(Parameters parameters, const std::vector<TensorSpec>& known, const std::string& file,
              std::vector<TensorSpec> specs, const std::string& model_dtype);

  /// As `Runtime::make_inputs`.
  c10::IValue make(const msg::MakeInputs& request, msg::MadeInputs& reply) const;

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
