#include "orchestrator/model/cache.hpp"

#include <algorithm>
#include <cctype>
#include <cstdio>
#include <fcntl.h>
#include <regex>
#include <sys/stat.h>

#include "common/hasher.hpp"
#include "common/text.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/base/yaml.hpp"

namespace shardprof {
namespace {

constexpr const char* origin_name = "origin.yml";
constexpr const char* compiled_label = "(compiled code)";
constexpr std::size_t key_digits = 16;

std::string entry_name(const CacheRequest& request) {
  constexpr std::size_t longest_label = 60;
  Hasher key;
  key.add(request.model);
  for (const std::string& option : request.options) key.add(option);
  std::string label = fs::path(request.model).filename().string().substr(0, longest_label);
  std::ranges::replace_if(label, [](unsigned char c) { return std::isalnum(c) == 0; }, '_');
  return label + "-" + key.hex().substr(0, key_digits);
}

bool is_entry_name(const std::string& name) {
  const std::size_t dash = name.find_last_not_of("0123456789abcdef");
  return dash != std::string::npos && name[dash] == '-' && name.size() - dash - 1 == key_digits;
}

std::string origin_text(const CacheRequest& request, const std::vector<fs::path>& files) {
  yaml::Node origin;
  origin.set("model", yaml::text(request.model));
  origin.set("options", yaml::text(join(request.options, " ")));
  origin.set("state", yaml::text(request.state.value_or("")));
  origin.set("python", yaml::text(request.python));
  yaml::Node& stamps = origin.set("files", yaml::map());
  for (const fs::path& file : files) stamps.set(file.string(), yaml::text(file_stamp(file)));
  return write_document(origin);
}

yaml::Node read_origin(const fs::path& layers) {
  return read_document(read_file(layers / origin_name), 1);
}

bool is_current(const fs::path& layers, const CacheRequest& request) {
  try {
    const yaml::Node origin = read_origin(layers);
    open_layer_folder(layers);
    if (origin.text_or("state", "") != request.state) return false;
    const auto unchanged = [](const yaml::Node& file) {
      return file_stamp(file.key) == file.scalar;
    };
    return request.python.empty() || (origin.text_or("python", "") == request.python &&
                                      std::ranges::all_of(origin.at("files").items, unchanged));
  } catch (const Error&) {
    return false;  // absent, or partly deleted
  }
}

/// A run that is reading the old layers never finds the folder missing.
void put_in_place(const fs::path& built, const fs::path& layers) {
  if (::renameat2(AT_FDCWD, built.c_str(), AT_FDCWD, layers.c_str(), RENAME_EXCHANGE) == 0) return;
  fs::remove_all(layers);
  fs::rename(built, layers);
}

void create_privately(const fs::path& folder) {
  create_folder(folder);
  std::error_code ignored;
  fs::permissions(cache_folder(), fs::perms::owner_all, ignored);
}

/// Creates it if need be, and keeps it from being removed.
std::shared_ptr<UniqueFd> hold_entry(const fs::path& entry, const LockWait& wait) {
  UniqueFd held;
  do {
    if (!fs::exists(entry)) create_privately(entry);
    held = open_folder(entry);
    if (!held && errno != ENOENT) throw os_error("cannot open " + entry.string());
    wait_for_lock(held.get(), Lock::shared, wait);
  } while (!is_still_at(held.get(), entry));
  return std::make_shared<UniqueFd>(std::move(held));
}

void build_entry(const fs::path& layers, const CacheRequest& request, const BuildLayers& build,
                 const LockWait& wait) {
  const fs::path lock_path = layers.parent_path() / "building";
  const UniqueFd lock(::open(lock_path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!lock) throw os_error("cannot write " + lock_path.string());
  wait_for_lock(lock.get(), Lock::exclusive, wait);
  if (is_current(layers, request)) return;
  const StagingFolder staging(layers.parent_path() / "partial");
  const fs::path built = staging.path() / "layers";
  const std::string origin = origin_text(request, build(built, staging.path()));
  OutputFile(built / origin_name, OutputFile::read_first).replace(origin);
  put_in_place(built, layers);
}

CacheEntry describe_entry(const fs::path& folder) {
  CacheEntry entry{folder};
  std::error_code vanished;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(folder, vanished)) {
    const std::uint64_t size = file.file_size(vanished);
    // The holes in a file take no room.
    constexpr std::uint64_t block_bytes = 512;
    if (struct stat status{}; !vanished && ::stat(file.path().c_str(), &status) == 0)
      entry.bytes += file.path().extension() == ".gguf" ? status.st_blocks * block_bytes : size;
  }
  try {
    const yaml::Node origin = read_origin(folder / "layers");
    entry.layers = layer_file_names(folder / "layers").size();
    entry.options = origin.text_or("options", "");
    entry.model = origin.text_or("model", "");
    if (entry.model == compiled_label) {
      entry.layers = std::ranges::count_if(fs::directory_iterator(folder / "layers", vanished),
                                           [](const auto& one) { return one.is_directory(); });
    }
  } catch (const Error&) {
    entry.model.clear();
  }
  return entry;
}

}  // namespace

LayerFolder cached_layers(const CacheRequest& request, const BuildLayers& build,
                          const LockWait& wait) {
  const fs::path entry = cache_folder() / entry_name(request);
  const fs::path layers = entry / "layers";
  std::shared_ptr<UniqueFd> held = hold_entry(entry, wait);
  try {
    if (!is_current(layers, request)) build_entry(layers, request, build, wait);
  } catch (...) {
    std::error_code ignored;
    if (!fs::exists(layers, ignored) && try_lock(held->get(), Lock::exclusive))
      fs::remove_all(entry, ignored);
    throw;
  }
  LayerFolder folder = open_layer_folder(layers);
  folder.lock = std::move(held);
  return folder;
}

std::optional<fs::path> changed_source_of(const fs::path& layers) {
  // A model's folder may also hold logs or results, and the libraries' files are listed too.
  static const std::regex of_model(
      R"(.*(config\.json|\.index\.json|\.safetensors|model.*\.bin|\.pt2))");
  if (!fs::exists(layers / origin_name)) return std::nullopt;
  const yaml::Node origin =
      yaml::in_file(layers / origin_name, [&] { return read_origin(layers); });
  const yaml::Node* files = origin.find("files");
  for (const yaml::Node& file : files != nullptr ? files->items : std::vector<yaml::Node>()) {
    const std::string name = fs::path(file.key).filename();
    const std::string stamp = file_stamp(file.key);
    const bool is_its_code =
        name.ends_with(".py") && fs::exists(fs::path(file.key).replace_filename("config.json"));
    if ((is_its_code || std::regex_match(name, of_model)) && !stamp.empty() && stamp != file.scalar)
      return file.key;
  }
  return std::nullopt;
}

bool may_be_stale(const fs::path& layers) {
  if (!fs::exists(layers / origin_name)) return false;
  return changed_source_of(layers) || read_origin(layers).text_or("state", "").empty();
}

std::shared_ptr<UniqueFd> hold_folder(const fs::path& layers) {
  std::error_code absent;
  const fs::path entry = fs::canonical(layers, absent).parent_path();
  return is_entry_name(entry.filename()) ? hold_entry(entry, {}) : nullptr;
}

LayerFolder open_and_hold(const fs::path& layers) {
  const std::shared_ptr<UniqueFd> held = hold_folder(layers);
  LayerFolder folder = open_layer_folder(layers);
  folder.lock = held;
  return folder;
}

fs::path received_layers(const std::string& model, const std::string& hash) {
  const CacheRequest request{.model = model, .options = {"received, with hash " + hash}};
  fs::path layers = cache_folder() / entry_name(request) / "layers";
  create_privately(layers);
  OutputFile(layers / origin_name, OutputFile::read_first).replace(origin_text(request, {}));
  return layers;
}

CachedFolder cached_folder(const std::string& model, const std::string& contents) {
  const CacheRequest request{.model = model, .options = {contents}};
  const fs::path entry = cache_folder() / entry_name(request);
  CachedFolder folder{entry / "layers", hold_entry(entry, {})};
  if (!fs::exists(folder.path / origin_name))
    OutputFile(folder.path / origin_name, OutputFile::read_first).replace(origin_text(request, {}));
  return folder;
}

void open_compiled_entry(const fs::path& layers, const std::string& target) {
  static std::map<fs::path, std::shared_ptr<UniqueFd>> held;
  if (held.contains(layers)) return;
  held[layers] = hold_entry(layers.parent_path(), {});
  OutputFile(layers / origin_name, OutputFile::read_first)
      .replace(origin_text({.model = compiled_label, .options = {target}}, {}));
}

std::vector<CacheEntry> cache_entries(const std::string& matching) {
  std::vector<CacheEntry> entries;
  std::error_code no_cache_yet;
  for (const fs::directory_entry& folder : fs::directory_iterator(cache_folder(), no_cache_yet)) {
    if (is_entry_name(folder.path().filename())) entries.push_back(describe_entry(folder));
  }
  std::erase_if(entries,
                [&](const CacheEntry& e) { return e.model.find(matching) == std::string::npos; });
  if (entries.empty() && !matching.empty()) {
    throw Error("no cached model has '" + matching + "' in its name; see `shardprof cache`");
  }
  std::ranges::sort(entries, {}, [](const CacheEntry& e) { return std::tie(e.model, e.options); });
  return entries;
}

bool remove_cache_entry(const CacheEntry& entry) {
  const UniqueFd folder = open_folder(entry.folder);
  if (!try_lock(folder.get(), Lock::exclusive)) return false;
  fs::remove_all(entry.folder);
  return true;
}

}  // namespace shardprof
