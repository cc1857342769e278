#include "orchestrator/model/gguf_names.hpp"

#include <fmt/format.h>
#include <regex>

#include "common/hasher.hpp"
#include "orchestrator/base/json.hpp"
#include "orchestrator/base/output_file.hpp"
#include "orchestrator/model/model_source.hpp"

namespace shardprof {
namespace {

constexpr const char* remote_module = "shardprof_export.hf.gguf_files";
constexpr const char* kept_contents = "(list of GGUF files)";
/// No path or address is longer, and a regular expression would run out of stack on one that is.
constexpr std::size_t longest_name = 4096;

using Parts = std::vector<GgufPart>;

std::string file_name_of(const std::string& path) { return path.substr(path.rfind('/') + 1); }

/// Returns the names of all the files of a split model, given one of them.
std::vector<std::string> names_of_parts(const std::string& name) {
  static const std::regex pattern(R"((.*)-\d{5}-of-(\d{5})(\.gguf(\?.*)?))");
  std::smatch found;
  if (!std::regex_match(name, found, pattern)) return {name};
  std::vector<std::string> names;
  for (int index = 1; index <= std::max(std::stoi(found[2]), 1); ++index)
    names.push_back(
        fmt::format("{}-{:05}-of-{}{}", found[1].str(), index, found[2].str(), found[3].str()));
  return names;
}

const std::regex& tag_pattern() {
  static const std::regex pattern(
      R"((?:^|[-._/])((?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]+)*|B?FP?(?:16|32)|(?:MX|NV)FP4(?:_MOE)?))(?=[-.]))",
      std::regex::icase);
  return pattern;
}

std::string tag_of(const std::string& name) {
  std::string last;
  for (std::sregex_iterator found(name.begin(), name.end(), tag_pattern());
       found != std::sregex_iterator(); ++found)
    last = (*found)[1];
  return last;
}

int bits_in(const std::string& tag) {
  const std::size_t digit = tag.find_first_of("0123456789");
  return digit == std::string::npos ? 0 : std::stoi(tag.substr(digit, 2));
}

/// The builds from before 2026 do not ask that a tag `starts_word`.
bool has_tag(const std::string& name, const std::string& tag, bool starts_word = true) {
  const std::string text = "/" + lower_case(name);
  const std::string wanted = lower_case(tag);
  for (std::size_t at = text.find(wanted, 1); at != std::string::npos;
       at = text.find(wanted, at + 1)) {
    const char after = text[at + wanted.size()];
    if ((!starts_word || std::string_view("-./").find(text[at - 1]) != std::string_view::npos) &&
        (after == '.' || after == '-'))
      return true;
  }
  return false;
}

bool is_gguf_name(const std::string& name) {
  return name.size() < longest_name && lower_case(name).ends_with(".gguf");
}

bool is_model_name(const std::string& path) {
  const std::string name = file_name_of(path);
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  return is_gguf_name(path) &&
         std::ranges::none_of(
             std::array{"mmproj", "imatrix", "mtp-", "dflash-", "eagle3-", "dspark-"}, has);
}

/// It lies in the model's folder or above. The nearest wins, and then the one with the most like
/// number of bits.
std::optional<GgufPart> projector_for(const NamedGguf& model, const Parts& all) {
  const auto rank = [&](const GgufPart& part) {
    return std::pair(-std::ranges::count(part.name, '/'),
                     std::abs(bits_in(tag_of(part.name)) - bits_in(model.tag)));
  };
  std::optional<GgufPart> best;
  for (const GgufPart& part : all) {
    if (is_gguf_name(part.name) && part.name.find("mmproj") != std::string::npos &&
        model.name().starts_with(part.name.substr(0, part.name.rfind('/') + 1)) &&
        (!best || rank(part) < rank(*best)))
      best = part;
  }
  return best;
}

/// A part that is missing has only its name.
NamedGguf gguf_with(const std::string& name, const Parts& all, const CachedFolder& kept) {
  NamedGguf file{.tag = tag_of(name), .kept = kept};
  for (const std::string& own : names_of_parts(name)) {
    const auto found = std::ranges::find(all, own, &GgufPart::name);
    file.parts.push_back(found != all.end() ? *found : GgufPart{own});
  }
  file.projector = projector_for(file, all);
  return file;
}

std::vector<NamedGguf> ggufs_among(const Parts& all, const CachedFolder& kept) {
  std::set<std::string> firsts;
  for (const GgufPart& part : all) {
    if (is_model_name(part.name)) firsts.insert(names_of_parts(part.name).front());
  }
  std::vector<NamedGguf> files;
  files.reserve(firsts.size());
  for (const std::string& name : firsts) files.push_back(gguf_with(name, all, kept));
  return files;
}

// On this machine

/// A repository has its larger quantisations in folders, which `depth` 1 takes in.
Parts parts_in(const fs::path& folder, int depth) {
  std::map<std::string, GgufPart> found;
  fs::recursive_directory_iterator walk(folder, fs::directory_options::skip_permission_denied);
  for (const fs::directory_entry& entry : walk) {
    const bool is_hidden = entry.path().filename().string().starts_with('.');
    if (is_hidden || walk.depth() == depth) walk.disable_recursion_pending();
    const std::string name = entry.path().lexically_relative(folder);
    if (std::error_code broken; !is_hidden && is_gguf_name(name) && entry.is_regular_file(broken))
      found[name] = {name, entry.file_size(), file_stamp(entry.path()), "", {entry.path()}};
  }
  Parts parts;
  for (const auto& [name, part] : found) parts.push_back(part);
  return parts;
}

/// Where a folder has several models, nothing tells which a projector belongs to.
bool are_one_model(const Parts& all) {
  std::set<std::string> stems;
  for (const GgufPart& part : all) {
    if (!is_model_name(part.name)) continue;
    const std::string name = file_name_of(part.name);
    const std::string tag = tag_of(name);
    stems.insert(tag.empty() ? names_of_parts(name).front() : name.substr(0, name.rfind(tag)));
  }
  return stems.size() == 1;
}

std::vector<NamedGguf> find_here(const fs::path& given) {
  const fs::path path = fs::absolute(given).lexically_normal();
  const bool is_folder = fs::is_directory(path);
  const fs::path folder = is_folder ? path : path.parent_path();
  Parts all = parts_in(folder, is_folder ? 1 : 0);
  if (is_folder && std::ranges::none_of(all, is_model_name, &GgufPart::name)) {
    if (fs::exists(path / "config.json")) return {};
    throw Error(given.string() + " has neither a model's GGUF file nor a config.json");
  }
  const std::string name = path.filename();
  if (!is_folder && std::ranges::count(all, name, &GgufPart::name) == 0)
    all.push_back({name, fs::file_size(path), file_stamp(path), "", {path}});
  const CachedFolder kept = cached_folder(fs::canonical(folder), kept_contents);
  std::vector<NamedGguf> files =
      is_folder ? ggufs_among(all, kept) : std::vector{gguf_with(name, all, kept)};
  for (NamedGguf& file : files) {
    if (!are_one_model(all)) file.projector.reset();
  }
  return files;
}

// On a server

/// A listing serves for an hour, and for longer while there is no network.
Parts listed_parts(const std::vector<std::string>& request, const CachedFolder& kept,
                   bool asks_again, Console& console) {
  Hasher key;
  for (const std::string& word : request) key.add(word);
  for (const char* name : {"HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "LLAMA_CACHE"})
    key.add(variable(name));
  const fs::path file = kept.path / ("listing-" + key.hex() + ".json");
  Json listing = Json::parse(fs::exists(file) ? read_file(file) : "", nullptr, false);
  if (listing.is_discarded() || asks_again ||
      fs::file_time_type::clock::now() - fs::last_write_time(file) > std::chrono::hours(1)) {
    Json fresh{{"offline", true}};
    try {
      fresh = Json::parse(run_python(remote_module, request));
    } catch (const Error& error) {
      if (listing.is_discarded() || !std::string_view(error.what()).starts_with("cannot reach"))
        throw;
    }
    if (!fresh.contains("offline")) {
      OutputFile(file, OutputFile::read_first).replace(json_text(fresh));
    } else {
      console.warning(std::string("the server cannot be reached, so this goes by ") +
                      (listing.is_discarded() ? "the files that this machine has"
                                              : "an earlier list of its files"));
    }
    if (!fresh.contains("offline") || listing.is_discarded()) listing = fresh;
  }
  Parts parts;
  for (const Json& one : listing.at("files")) {
    const auto places = one.value("places", std::vector<std::string>());
    parts.push_back({one.at("name"), one.at("bytes"), one.at("version"), one.value("url", ""),
                     std::vector<fs::path>(places.begin(), places.end())});
  }
  return parts;
}

struct HubName {
  std::string repository;
  std::string tag;
  std::string file;
};

/// People also paste the address of a repository's page, or of a file's.
std::optional<HubName> hub_name_in(const std::string& name) {
  static const std::regex pattern(
      R"(((?:https://)?(?:huggingface|hf)\.co/)?(\w[\w.-]*/[\w.-]+)(?::([\w.-]+)|)"
      R"(/(?:blob|resolve)/main/([^?%]+)(?:\?.*)?|/tree/main/?|/)?)");
  std::smatch found;
  if (name.size() >= longest_name || !std::regex_match(name, found, pattern) ||
      is_gguf_name(found[2]) || found[2].str().ends_with(".py") ||
      (found[4].matched && !found[1].matched))
    return std::nullopt;
  return HubName{found[2], found[3], found[4]};
}

std::vector<NamedGguf> find_on_hub(const HubName& name, bool asks_again, Console& console) {
  const std::string& repository = name.repository;
  const CachedFolder kept = cached_folder(repository, kept_contents);
  const Parts all = listed_parts({"repository", repository}, kept, asks_again, console);
  std::vector<NamedGguf> files = ggufs_among(all, kept);
  const bool is_open = name.tag.empty() && name.file.empty();
  if (files.empty()) {
    if (is_open && std::ranges::count(all, "config.json", &GgufPart::name) > 0) return {};
    throw Error(repository + " has no GGUF file of a model" +
                (is_open ? ", and no config.json" : "; look for a repository that ends in -GGUF"));
  }
  for (NamedGguf& file : files) {
    const auto shares_tag = [&](const NamedGguf& one) {
      return has_tag(one.name(), file.tag, false);
    };
    file.fetch_flags = {"-hf", repository, "-hff", file.name()};
    if (!file.tag.empty() && has_tag(file.name(), file.tag) &&
        std::ranges::count_if(files, shares_tag) == 1)
      file.fetch_flags = {"-hf", repository + ":" + file.tag};
  }
  if (is_open) return files;
  const auto found = std::ranges::find_if(files, [&](const NamedGguf& file) {
    return name.file.empty() ? has_tag(file.name(), name.tag)
                             : file.name() == names_of_parts(name.file).front();
  });
  if (found != files.end()) return {*found};
  throw Error(fmt::format("{} has no {}; it has {}", repository,
                          name.file.empty() ? "quantisation " + name.tag : "model " + name.file,
                          join(files, ", ", [](const NamedGguf& one) {
                            return one.tag.empty() ? one.name() : one.tag;
                          })));
}

bool is_url(const std::string& name) {
  return name.size() < longest_name &&
         (name.starts_with("http://") || name.starts_with("https://"));
}

NamedGguf find_at(const std::string& url, bool asks_again, Console& console) {
  // The cache's entry must not show a password or a signature.
  const std::string shown = std::regex_replace(url, std::regex(R"((//)[^/]*@|[?#].*)"), "$1");
  const std::vector<std::string> urls = names_of_parts(url);
  std::vector<std::string> request{"addresses"};
  request.insert(request.end(), urls.begin(), urls.end());
  NamedGguf file{.fetch_flags = {"-mu", urls.front()}, .kept = cached_folder(shown, kept_contents)};
  file.parts = listed_parts(request, file.kept, asks_again, console);
  for (std::size_t i = 0; i < urls.size(); ++i) file.parts.at(i).url = urls[i];
  file.tag = tag_of(file.name());
  return file;
}

}  // namespace

std::optional<fs::path> GgufPart::held() const {
  const auto found = std::ranges::find_if(places, [&](const fs::path& place) {
    std::error_code absent;
    return fs::file_size(place, absent) == bytes;
  });
  return found != places.end() ? std::optional(*found) : std::nullopt;
}

std::uint64_t NamedGguf::bytes() const {
  std::uint64_t total = 0;
  for (const GgufPart& part : parts) total += part.bytes;
  return total;
}

std::optional<fs::path> NamedGguf::held() const {
  std::optional<fs::path> first = parts.front().held();
  const auto is_beside = [&](const GgufPart& part) {
    return part.held().value_or("").parent_path() == first->parent_path();
  };
  return first && std::ranges::all_of(parts, is_beside) ? first : std::nullopt;
}

std::vector<std::string> NamedGguf::server_flags() const {
  if (!held() || (projector && !projector->held())) return fetch_flags;
  std::vector<std::string> flags{"-m", held().value()};
  if (projector) flags.insert(flags.end(), {"--mmproj", projector->held().value()});
  return flags;
}

bool surely_names_gguf(const std::string& name) {
  std::error_code absent;
  if (fs::is_directory(name, absent)) {
    return !fs::exists(fs::path(name) / "config.json") && layer_file_names(name).empty() &&
           std::ranges::any_of(parts_in(name, 1), is_model_name, &GgufPart::name);
  }
  if (fs::exists(name, absent)) return false;
  const std::optional<HubName> hub = hub_name_in(name);
  return hub ? !hub->tag.empty() || !hub->file.empty() ||
                   lower_case(hub->repository).ends_with("-gguf")
             : is_url(name);
}

std::vector<NamedGguf> find_ggufs(const std::string& name, bool asks_again, Console& console) {
  if (std::error_code absent; fs::exists(name, absent)) return find_here(name);
  if (const std::optional<HubName> hub = hub_name_in(name))
    return find_on_hub(*hub, asks_again, console);
  if (is_url(name)) return {find_at(name, asks_again, console)};
  throw Error("there is no file or folder " + name +
              ", and it is neither a URL nor a name such as OWNER/REPO:Q4_K_M");
}

const NamedGguf& usual_gguf(const std::vector<NamedGguf>& all) {
  for (const char* tag : {"Q4_K_M", "Q8_0"}) {
    for (const NamedGguf& file : all) {
      if (has_tag(file.name(), tag)) return file;
    }
  }
  return all.at(0);
}

fs::path fetch_headers(const NamedGguf& file, const fs::path& folder) {
  std::vector<std::string> request{"headers"};
  for (const GgufPart& part : file.parts) {
    if (part.url.empty()) {
      const auto lacking = std::ranges::find_if(
          file.parts, [](const GgufPart& one) { return one.url.empty() && !one.held(); });
      throw Error((lacking != file.parts.end() ? *lacking : part).name +
                  " is missing, and the model needs all its parts");
    }
    const std::string name = file_name_of(part.name);
    request.insert(request.end(), {folder / (is_gguf_name(name) ? name : "model.gguf"), part.url});
  }
  run_python(remote_module, request);
  return request[1];
}

}  // namespace shardprof
