// The functions of llama.cpp and ggml that the worker calls. They are looked up by name in the
// program that the worker has been loaded into.
//
// llama.cpp's structs change every few weeks, so none is declared here but `RetiredBatch`. All that
// these functions take is numbers, pointers and `Opaque` bytes.
#pragma once

#include <array>
#include <cstdint>
#include <dlfcn.h>
#include <string>

#include "common/error.hpp"

namespace shardprof::llama::api {

struct Batch;
struct Buffer;
struct BufferType;
struct Context;
struct Device;
struct Event;
struct Graph;
struct Memory;
struct Model;
struct Registry;
struct Scheduler;
struct Tensor;
struct Tensors;
struct ThreadPool;
struct Vocabulary;

/// Holds a struct of parameters that llama.cpp has filled in, whatever its layout. The 64-bit
/// calling conventions pass every large struct alike, so one with spare bytes at its end will do.
struct Opaque {
  std::array<std::uint64_t, 256> words;
};

/// Builds that lack `llama_process` take this. It was deprecated as it is, so it cannot change.
struct RetiredBatch {
  std::int32_t count;
  std::int32_t* ids;
  float* embeddings;
  std::int32_t* positions;
  std::int32_t* user_counts;
  std::int32_t** users;
  std::int8_t* has_logits;
};

template <typename Signature>
class Function;

template <typename Result, typename... Arguments>
class Function<Result(Arguments...)> {
 public:
  constexpr explicit Function(const char* name) : name_(name) {}

  bool exists() const {
    if (address_ == nullptr) address_ = ::dlsym(RTLD_NEXT, name_);
    return address_ != nullptr;
  }
  Result operator()(Arguments... arguments) const {
    if (!exists())
      throw Error(std::string("this llama.cpp cannot be measured, as its libraries lack ") + name_);
    return reinterpret_cast<Result (*)(Arguments...)>(address_)(arguments...);
  }

 private:
  const char* name_;
  mutable void* address_ = nullptr;
};

using LogCallback = void (*)(int level, const char* text, void* data);
using NodeCallback = bool (*)(Tensor* node, bool is_asking, void* data);
constexpr int error_level = 4;
constexpr int decode_process = 1;
constexpr int gpu_type = 1;
constexpr int integrated_gpu_type = 2;

// NOLINTNEXTLINE(bugprone-macro-parentheses): the second argument is a name that is declared
#define SHARDPROF_IMPORT(result, name, arguments) \
  inline const Function<result arguments> name(#name)

SHARDPROF_IMPORT(const char*, ggml_version, ());
SHARDPROF_IMPORT(const char*, ggml_commit, ());
SHARDPROF_IMPORT(void*, ggml_set_abort_callback, (void (*)(const char*)));
SHARDPROF_IMPORT(const char*, ggml_type_name, (int));
SHARDPROF_IMPORT(std::size_t, ggml_row_size, (int, std::int64_t));
SHARDPROF_IMPORT(std::size_t, ggml_quantize_chunk,
                 (int, const float*, void*, std::int64_t, std::int64_t, std::int64_t,
                  const float*));
SHARDPROF_IMPORT(bool, ggml_quantize_requires_imatrix, (int));
SHARDPROF_IMPORT(void, ggml_threadpool_params_init, (Opaque*, int));

SHARDPROF_IMPORT(const char*, ggml_get_name, (const Tensor*));
SHARDPROF_IMPORT(const char*, ggml_op_desc, (const Tensor*));
SHARDPROF_IMPORT(std::size_t, ggml_nbytes, (const Tensor*));
SHARDPROF_IMPORT(void*, ggml_get_data, (const Tensor*));
SHARDPROF_IMPORT(std::int64_t, ggml_nelements, (const Tensor*));
SHARDPROF_IMPORT(std::int64_t, ggml_nrows, (const Tensor*));
SHARDPROF_IMPORT(Tensor*, ggml_get_first_tensor, (const Tensors*));
SHARDPROF_IMPORT(Tensor*, ggml_get_next_tensor, (const Tensors*, Tensor*));
SHARDPROF_IMPORT(int, ggml_graph_n_nodes, (Graph*));
SHARDPROF_IMPORT(Tensor*, ggml_graph_node, (Graph*, int));

SHARDPROF_IMPORT(void, ggml_backend_load_all, ());
SHARDPROF_IMPORT(void, ggml_backend_register, (Registry*));
SHARDPROF_IMPORT(Registry*, ggml_backend_reg_by_name, (const char*));
SHARDPROF_IMPORT(void*, ggml_backend_reg_get_proc_address, (Registry*, const char*));
SHARDPROF_IMPORT(const char*, ggml_backend_reg_name, (Registry*));
SHARDPROF_IMPORT(std::size_t, ggml_backend_reg_dev_count, (Registry*));
SHARDPROF_IMPORT(Device*, ggml_backend_reg_dev_get, (Registry*, std::size_t));
SHARDPROF_IMPORT(std::size_t, ggml_backend_dev_count, ());
SHARDPROF_IMPORT(Device*, ggml_backend_dev_get, (std::size_t));
SHARDPROF_IMPORT(Device*, ggml_backend_dev_by_name, (const char*));
SHARDPROF_IMPORT(const char*, ggml_backend_dev_name, (Device*));
SHARDPROF_IMPORT(const char*, ggml_backend_dev_description, (Device*));
SHARDPROF_IMPORT(int, ggml_backend_dev_type, (Device*));
SHARDPROF_IMPORT(void, ggml_backend_dev_memory, (Device*, std::size_t*, std::size_t*));
SHARDPROF_IMPORT(Registry*, ggml_backend_dev_backend_reg, (Device*));
SHARDPROF_IMPORT(void*, ggml_backend_dev_init, (Device*, const char*));
SHARDPROF_IMPORT(BufferType*, ggml_backend_dev_buffer_type, (Device*));
SHARDPROF_IMPORT(BufferType*, ggml_backend_dev_host_buffer_type, (Device*));
SHARDPROF_IMPORT(bool, ggml_backend_dev_offload_op, (Device*, const Tensor*));
SHARDPROF_IMPORT(Event*, ggml_backend_event_new, (Device*));
SHARDPROF_IMPORT(const char*, ggml_backend_buft_name, (BufferType*));
SHARDPROF_IMPORT(bool, ggml_backend_buft_is_host, (BufferType*));
SHARDPROF_IMPORT(Device*, ggml_backend_buft_get_device, (BufferType*));
SHARDPROF_IMPORT(std::size_t, ggml_backend_buft_get_alloc_size, (BufferType*, const Tensor*));
SHARDPROF_IMPORT(BufferType*, ggml_backend_buffer_get_type, (Buffer*));
SHARDPROF_IMPORT(Buffer*, ggml_backend_alloc_ctx_tensors_from_buft, (Tensors*, BufferType*));
SHARDPROF_IMPORT(int, ggml_backend_tensor_alloc, (Buffer*, Tensor*, void*));
SHARDPROF_IMPORT(void, ggml_backend_tensor_set, (Tensor*, const void*, std::size_t, std::size_t));
SHARDPROF_IMPORT(void, ggml_backend_tensor_get, (const Tensor*, void*, std::size_t, std::size_t));
SHARDPROF_IMPORT(void, ggml_backend_sched_set_eval_callback, (Scheduler*, NodeCallback, void*));
SHARDPROF_IMPORT(int, ggml_backend_sched_graph_compute_async, (Scheduler*, Graph*));

SHARDPROF_IMPORT(void, llama_log_set, (LogCallback, void*));
SHARDPROF_IMPORT(Model*, llama_model_load_from_file, (const char*, Opaque));
SHARDPROF_IMPORT(void, llama_model_free, (Model*));
SHARDPROF_IMPORT(const Vocabulary*, llama_model_get_vocab, (const Model*));
SHARDPROF_IMPORT(int, llama_model_n_ctx_train, (const Model*));
SHARDPROF_IMPORT(int, llama_model_n_embd, (const Model*));
SHARDPROF_IMPORT(int, llama_model_n_head, (const Model*));
SHARDPROF_IMPORT(int, llama_model_n_head_kv, (const Model*));
SHARDPROF_IMPORT(int, llama_model_n_swa, (const Model*));
SHARDPROF_IMPORT(bool, llama_model_has_encoder, (const Model*));
SHARDPROF_IMPORT(bool, llama_model_has_decoder, (const Model*));
SHARDPROF_IMPORT(bool, llama_model_is_diffusion, (const Model*));
SHARDPROF_IMPORT(int, llama_vocab_type, (const Vocabulary*));
SHARDPROF_IMPORT(int, llama_vocab_n_tokens, (const Vocabulary*));
SHARDPROF_IMPORT(int, llama_tokenize,
                 (const Vocabulary*, const char*, int, std::int32_t*, int, bool, bool));
SHARDPROF_IMPORT(int, llama_detokenize,
                 (const Vocabulary*, const std::int32_t*, int, char*, int, bool, bool));

SHARDPROF_IMPORT(Context*, llama_init_from_model, (Model*, Opaque));
SHARDPROF_IMPORT(void, llama_free, (Context*));
SHARDPROF_IMPORT(std::uint32_t, llama_n_batch, (const Context*));
SHARDPROF_IMPORT(std::uint32_t, llama_n_seq_max, (const Context*));
SHARDPROF_IMPORT(int, llama_n_threads, (Context*));
SHARDPROF_IMPORT(int, llama_n_threads_batch, (Context*));
SHARDPROF_IMPORT(void, llama_set_n_threads, (Context*, int, int));
SHARDPROF_IMPORT(void, llama_attach_threadpool, (Context*, ThreadPool*, ThreadPool*));
SHARDPROF_IMPORT(Memory*, llama_get_memory, (const Context*));
SHARDPROF_IMPORT(void, llama_memory_clear, (Memory*, bool));
SHARDPROF_IMPORT(void, llama_synchronize, (Context*));
SHARDPROF_IMPORT(float*, llama_get_logits_ith, (Context*, int));
SHARDPROF_IMPORT(int, llama_decode, (Context*, RetiredBatch));
SHARDPROF_IMPORT(int, llama_process, (Context*, int, Batch*));
SHARDPROF_IMPORT(Batch*, llama_batch_ext_init, (Context*));
SHARDPROF_IMPORT(void, llama_batch_ext_free, (Batch*));
SHARDPROF_IMPORT(int, llama_batch_ext_add_token, (Batch*, int, std::int32_t));
SHARDPROF_IMPORT(bool, llama_batch_ext_set_pos, (Batch*, int, const std::int32_t*));
SHARDPROF_IMPORT(bool, llama_batch_ext_set_output_logits, (Batch*, int, bool));

#undef SHARDPROF_IMPORT

}  // namespace shardprof::llama::api
