#include "common/array_file.hpp"

#include <algorithm>
#include <bit>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <zip.h>

#include "common/error.hpp"
#include "common/limits.hpp"
#include "common/text.hpp"

namespace shardprof {
namespace {

// NumPy's own reader stops at 10,000.
constexpr std::size_t longest_header = 1 << 16;

Error damaged() { return Error{"its header is damaged; save it again with numpy.save"}; }

/// The text after the key and its colon. No value that we accept can hold a key's name.
std::string value_of(const std::string& dict, const std::string& key) {
  const std::size_t at = std::min(dict.find("'" + key + "'"), dict.find('"' + key + '"'));
  if (at == std::string::npos) throw damaged();
  const std::string rest = trim(dict.substr(at + key.size() + 2));
  if (!rest.starts_with(':')) throw damaged();
  return trim(rest.substr(1));
}

/// Sets all but the shape, and returns the bytes of one element.
std::size_t read_type(const std::string& value, NpyHeader& header) {
  static const std::map<std::string, std::string> names{
      {"b1", "bool"},      {"i1", "int8"},       {"i2", "int16"},   {"i4", "int32"},
      {"i8", "int64"},     {"u1", "uint8"},      {"u2", "uint16"},  {"u4", "uint32"},
      {"u8", "uint64"},    {"f2", "float16"},    {"f4", "float32"}, {"f8", "float64"},
      {"c8", "complex64"}, {"c16", "complex128"}};
  if (value.starts_with('[')) throw Error("it has named fields; save each as an array of its own");
  const std::size_t end = value.empty() ? 0 : value.find(value[0], 1);
  if (end == std::string::npos || end < 2) throw damaged();
  std::string code = value.substr(1, end - 1);
  const char order = code[0];
  if (std::string_view("<>|=").find(order) != std::string_view::npos) code.erase(0, 1);
  if (code.starts_with('O')) {
    throw Error("it holds pickled Python objects, which are never loaded; save arrays of numbers");
  }
  const auto name = names.find(code);
  if (name == names.end()) {
    throw Error("its type '" + code.substr(0, 16) + "' is no tensor type; save arrays of numbers");
  }
  const std::size_t bytes = std::stoul(code.substr(1));
  header.tensor.dtype = "torch." + name->second;
  if (order == (std::endian::native == std::endian::little ? '>' : '<')) {
    header.swap_bytes = code[0] == 'c' ? bytes / 2 : bytes;
  }
  return bytes;
}

Shape read_shape(const std::string& value) {
  const std::size_t end = value.find(')');
  if (!value.starts_with('(') || end == std::string::npos) throw damaged();
  std::vector<std::string> parts = split(value.substr(1, end - 1), ',');
  if (trim(parts.back()).empty()) parts.pop_back();
  Shape shape;
  for (const std::string& part : parts) {
    std::string digits = trim(part);
    if (digits.ends_with('L')) digits.pop_back();  // as Python 2 wrote them
    const char* last = digits.data() + digits.size();
    const auto [stop, error] = std::from_chars(digits.data(), last, shape.emplace_back());
    if (error != std::errc() || stop != last || shape.back() < 0) throw damaged();
  }
  return shape;
}

}  // namespace

NpyHeader read_npy_header(const std::function<void(std::span<char>)>& read) {
  const auto next = [&](std::size_t count) {
    std::string bytes(count, '\0');
    read(bytes);
    return bytes;
  };
  if (next(npy_magic.size()) != npy_magic) throw Error("it is not a NumPy array");
  const char version = next(2)[0];
  if (version < 1 || version > 3) throw damaged();
  std::size_t length = 0;
  int shift = 0;
  for (const char byte : next(version == 1 ? 2 : 4)) {
    length |= std::size_t{static_cast<unsigned char>(byte)} << shift;
    shift += 8;
  }
  if (length > longest_header) throw damaged();
  const std::string dict = next(length);

  NpyHeader header;
  header.tensor.bytes = read_type(value_of(dict, "descr"), header);
  header.tensor.sizes = read_shape(value_of(dict, "shape"));
  const std::string order = value_of(dict, "fortran_order");
  header.fortran_order = order.starts_with("True");
  if (!header.fortran_order && !order.starts_with("False")) throw damaged();
  check_tensor_size(spec_of(header.tensor, 0), {.batch = 1});
  for (const std::int64_t size : header.tensor.sizes) {
    header.tensor.bytes *= static_cast<std::uint64_t>(size);
  }
  return header;
}

namespace {

using Zip = std::unique_ptr<zip_t, decltype(&zip_discard)>;
/// Reads up to that many bytes and returns how many; 0 at the end.
using ReadSome = std::function<std::size_t(std::span<char>)>;

Zip open_zip(const std::string& path) {
  return {zip_open(path.c_str(), ZIP_RDONLY, nullptr), zip_discard};
}

std::vector<std::string> names_in(zip_t* zip) {
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(zip, 0); ++i) {
    const char* name = zip_get_name(zip, static_cast<zip_uint64_t>(i), 0);
    names.emplace_back(name != nullptr ? name : "");
  }
  return names;
}

void read_array(const std::string& name, std::uint64_t size, const ReadSome& read_some,
                const ArraySink& sink) {
  const auto cut_short = [] { return Error("it is cut short; copy or save it again"); };
  const auto read = [&](std::span<char> rest) {
    size -= std::min<std::uint64_t>(size, rest.size());
    while (!rest.empty()) {
      const std::size_t count = read_some(rest);
      if (count == 0) throw cut_short();
      rest = rest.subspan(count);
    }
  };
  const NpyHeader header = read_npy_header(read);
  if (header.tensor.bytes > size) throw cut_short();  // before anyone makes room for it
  const std::span<char> data = sink(name, header);
  read(data);
  char next = 0;
  if (!data.empty()) read_some({&next, 1});  // an archive checks its checksum at the end
  for (std::size_t at = 0; header.swap_bytes > 1 && at < data.size(); at += header.swap_bytes) {
    std::ranges::reverse(data.subspan(at, header.swap_bytes));
  }
}

void read_entry(zip_t* zip, zip_uint64_t index, const std::string& name, const ArraySink& sink) {
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> entry(zip_fopen_index(zip, index, 0),
                                                                 zip_fclose);
  zip_stat_t status{};
  if (!entry || zip_stat_index(zip, index, 0, &status) != 0) throw Error(zip_strerror(zip));
  const auto read_some = [&](std::span<char> bytes) {
    const zip_int64_t count = zip_fread(entry.get(), bytes.data(), bytes.size());
    if (count < 0) throw Error(std::string("it is damaged: ") + zip_file_strerror(entry.get()));
    return static_cast<std::size_t>(count);
  };
  read_array(name, status.size, read_some, sink);
}

template <typename Read>
void reading(const std::string& what, Read read) {
  try {
    read();
  } catch (const Error& error) {
    throw Error("cannot read " + what + ": " + error.what());
  }
}

}  // namespace

void read_arrays(const std::string& path, const ArraySink& sink) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw os_error("cannot read " + path);
  const auto read_some = [&](std::span<char> bytes) {
    return static_cast<std::size_t>(file.read(bytes.data(), std::ssize(bytes)).gcount());
  };
  if (file.peek() == static_cast<unsigned char>(npy_magic[0])) {
    reading(path, [&] { read_array("", std::filesystem::file_size(path), read_some, sink); });
    return;
  }
  const Zip zip = open_zip(path);
  const std::vector<std::string> names = zip ? names_in(zip.get()) : std::vector<std::string>();
  const auto is_array = [](const std::string& name) { return name.ends_with(".npy"); };
  if (names.empty() || !std::ranges::all_of(names, is_array)) {
    throw Error(path + " is not a whole .npz or .npy file of arrays; save them with numpy.savez");
  }
  for (std::size_t i = 0; i < names.size(); ++i) {
    const std::string name = names[i].substr(0, names[i].rfind('.'));
    reading(std::string("the array ").append(name).append(" of ").append(path),
            [&] { read_entry(zip.get(), i, name, sink); });
  }
}

std::vector<std::string> zip_entry_names(const std::string& path) {
  const Zip zip = open_zip(path);
  return zip ? names_in(zip.get()) : std::vector<std::string>();
}

}  // namespace shardprof
