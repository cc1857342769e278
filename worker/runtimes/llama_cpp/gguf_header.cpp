#include "worker/runtimes/llama_cpp/gguf_header.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "worker/runtimes/llama_cpp/api.hpp"

namespace shardprof::llama {
namespace {

constexpr std::uint32_t uint32_type = 4;
constexpr std::uint32_t float_type = 6;
constexpr std::uint32_t text_type = 8;
constexpr std::uint32_t list_type = 9;
constexpr std::uint32_t double_type = 12;
/// This has the bytes of each type of value. A text and a list have none of their own.
constexpr std::array<std::size_t, 13> value_bytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
constexpr std::size_t list_start_bytes = sizeof(std::uint32_t) + sizeof(std::uint64_t);

template <typename Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string bytes_of_text(const std::string& text) {
  return bytes_of<std::uint64_t>(text.size()) + text;
}

template <typename Number>
Number number_in(std::string_view bytes) {
  Number number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

class HeaderReader {
 public:
  explicit HeaderReader(const std::filesystem::path& path) : path_(path), file_(path) {
    if (!file_) throw os_error("cannot read " + path.string());
    left_ = std::filesystem::file_size(path);
  }

  void require(bool is_sound) const {
    if (!is_sound)
      throw Error(path_.string() + " is truncated, damaged or no GGUF file; download it again");
  }
  std::string take(std::uint64_t count, std::size_t each = 1) {
    require(count <= left_ / each);
    std::string bytes(count * each, ' ');
    require(!file_.read(bytes.data(), std::ssize(bytes)).fail());
    left_ -= bytes.size();
    return bytes;
  }
  template <typename Number>
  Number number() {
    return number_in<Number>(take(sizeof(Number)));
  }
  std::string text() { return take(number<std::uint64_t>()); }

  std::string value(std::uint32_t type) {
    require(type < value_bytes.size());
    if (type == text_type) return bytes_of_text(text());
    if (type != list_type) return take(value_bytes[type]);
    const auto inner = number<std::uint32_t>();
    const auto count = number<std::uint64_t>();
    require(inner < value_bytes.size() && inner != list_type);
    std::string bytes = bytes_of(inner) + bytes_of(count);
    if (inner != text_type) return bytes + take(count, value_bytes[inner]);
    for (std::uint64_t i = 0; i < count; ++i) bytes += bytes_of_text(text());
    return bytes;
  }
  std::uint64_t position() { return file_.tellg(); }

 private:
  std::filesystem::path path_;
  std::ifstream file_;
  std::uint64_t left_ = 0;
};

}  // namespace

std::uint64_t GgufTensor::bytes() const {
  std::uint64_t total = api::ggml_row_size(static_cast<int>(type), sizes[0]);
  for (std::size_t i = 1; i < sizes.size(); ++i) total *= sizes[i];
  return total;
}

GgufHeader GgufHeader::read(const std::filesystem::path& path) {
  constexpr std::uint32_t most_dimensions = 4;
  HeaderReader reader(path);
  reader.require(reader.take(4) == "GGUF");
  const auto version = reader.number<std::uint32_t>();
  reader.require(version == 2 || version == 3);
  auto tensor_count = reader.number<std::uint64_t>();
  GgufHeader header;
  for (auto keys = reader.number<std::uint64_t>(); keys > 0; --keys) {
    Value value{reader.text(), reader.number<std::uint32_t>()};
    value.bytes = reader.value(value.type);
    reader.require(!value.key.empty());
    header.values_.push_back(std::move(value));
  }
  for (; tensor_count > 0; --tensor_count) {
    GgufTensor tensor{reader.text()};
    const auto dimensions = reader.number<std::uint32_t>();
    reader.require(dimensions <= most_dimensions && !tensor.name.empty());
    tensor.sizes.assign(std::max(dimensions, 1U), 1);
    for (std::uint32_t i = 0; i < dimensions; ++i) tensor.sizes[i] = reader.number<std::int64_t>();
    tensor.type = reader.number<std::uint32_t>();
    tensor.offset_bytes = reader.number<std::uint64_t>();
    header.tensors.push_back(std::move(tensor));
  }
  header.data_offset_bytes = header.aligned(reader.position());
  return header;
}

std::string GgufHeader::lay_out() {
  std::string bytes = "GGUF" + bytes_of<std::uint32_t>(3) +
                      bytes_of<std::uint64_t>(tensors.size()) +
                      bytes_of<std::uint64_t>(values_.size());
  for (const auto& [key, type, own] : values_) bytes += bytes_of_text(key) + bytes_of(type) + own;
  std::uint64_t end = 0;
  for (GgufTensor& tensor : tensors) {
    tensor.offset_bytes = end;
    end = aligned(end + tensor.bytes());
    bytes += bytes_of_text(tensor.name) + bytes_of<std::uint32_t>(tensor.sizes.size());
    for (const std::int64_t size : tensor.sizes) bytes += bytes_of(size);
    bytes += bytes_of(tensor.type) + bytes_of(tensor.offset_bytes);
  }
  data_offset_bytes = aligned(bytes.size());
  bytes.resize(data_offset_bytes);
  return bytes;
}

std::uint64_t GgufHeader::aligned(std::uint64_t bytes) const {
  const std::int64_t stated = count("general.alignment");
  const std::uint64_t step = stated > 0 ? stated : 32;
  return (bytes + step - 1) / step * step;
}

const GgufHeader::Value* GgufHeader::find(const std::string& key) const {
  const auto found = std::ranges::find(values_, key, &Value::key);
  return found != values_.end() ? &*found : nullptr;
}

std::int64_t GgufHeader::count(const std::string& key) const {
  const Value* value = find(key);
  const bool is_whole = value != nullptr && value_bytes[value->type] > 0 &&
                        value->type != float_type && value->type != double_type;
  return is_whole ? number_in<std::int64_t>(value->bytes) : 0;
}

std::string GgufHeader::text(const std::string& key) const {
  const Value* value = find(key);
  return value != nullptr && value->type == text_type ? value->bytes.substr(sizeof(std::uint64_t))
                                                      : "";
}

std::vector<std::string> GgufHeader::entries(const std::string& key) const {
  const Value* value = find(key);
  if (value == nullptr || value->type != list_type) return {};
  const std::size_t each = value_bytes[number_in<std::uint32_t>(value->bytes)];
  std::vector<std::string> all;
  for (std::size_t at = list_start_bytes; each > 0 && at < value->bytes.size(); at += each)
    all.push_back(value->bytes.substr(at, each));
  return all;
}

std::vector<std::string> GgufHeader::keys() const {
  std::vector<std::string> all(values_.size());
  std::ranges::transform(values_, all.begin(), &Value::key);
  return all;
}

void GgufHeader::set(Value value) {
  erase(value.key);
  values_.push_back(std::move(value));
}

void GgufHeader::set_count(const std::string& key, std::uint32_t count) {
  set({key, uint32_type, bytes_of(count)});
}

void GgufHeader::set_text(const std::string& key, const std::string& text) {
  set({key, text_type, bytes_of_text(text)});
}

void GgufHeader::set_entries(const std::string& key, const std::vector<std::string>& entries) {
  std::string bytes =
      find(key)->bytes.substr(0, sizeof(std::uint32_t)) + bytes_of<std::uint64_t>(entries.size());
  for (const std::string& entry : entries) bytes += entry;
  set({key, list_type, bytes});
}

void GgufHeader::erase(const std::string& key) {
  std::erase_if(values_, [&](const Value& value) { return value.key == key; });
}

}  // namespace shardprof::llama
