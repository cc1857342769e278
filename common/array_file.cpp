#include "common/array_file.hpp"

#include <zip.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <memory>

#include "common/error.hpp"

namespace shardprof {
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
