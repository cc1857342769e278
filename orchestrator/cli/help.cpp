#include "orchestrator/cli/help.hpp"

#include <fmt/format.h>
#include <map>

#include "orchestrator/cli/spellings.hpp"

namespace shardprof::cli {
namespace {

struct Example {
  const char* purpose;
  const char* command;
};

struct Guide {
  std::vector<Example> examples;
  const char* common_flags = "";  // With none, the command has few enough to list them all.
};

const std::map<std::string, Guide>& guides() {
  static const std::map<std::string, Guide> all{
      {"shardprof",
       {{{"Which GGUF file to get for llama.cpp, and its flags", "tune OWNER/REPO -c 32k"},
         {"Measure a language model: a prompt of 512 tokens, an answer of 128",
          "profile -m OWNER/MODEL -p 512 -n 128 -o r.yml"},
         {"Then split it over two hosts", "plan r.yml --stages 2 --memory 24GB"}}}},
      {"shardprof tune",
       {{{"Compare a repository's files before the download", "tune OWNER/REPO -c 32k"},
         {"Print only the flags for a file", "tune model.gguf --format llama.cpp"},
         {"A device map for a model of transformers", "tune OWNER/MODEL --format device-map"}},
        "--min-speed --format --html --verify --prompt --gen --context --users --device --memory "
        "--threads --llama-cpp --rpc --force"}},
      {"shardprof profile",
       {{{"A language model: a prompt of 512 tokens, an answer of 128",
          "profile -m OWNER/MODEL -p 512 -n 128 -o r.yml"},
         {"Forward passes on a GPU",
          "profile -m google/vit-base-patch16-224 -b 8 -d cuda -o r.yml"},
         {"Steps of training", "profile -m OWNER/MODEL --train --seq-len 512 -b 1 -o r.yml"}},
        "--results-yml --model-name --model-file --random-weights --seq-len --dtype --shape-input "
        "--batch-size --prompt --gen --context --users --train --max-time --force --device "
        "--tensor-parallel --threads"}},
      {"shardprof fleet",
       {{{"Under mpirun -H a,b,c: measure each kind of host, and the links",
          "fleet -m OWNER/MODEL -p 512 -n 128 -o fleet"},
         {"Then plan for those hosts", "plan --cluster fleet/cluster.yml"}},
        "--output --model-name --model-file --dtype --batch-size --prompt --gen --context --users "
        "--train --force --device --tensor-parallel --threads"}},
      {"shardprof plan",
       {{{"Split over two equal hosts, for four users",
          "plan r.yml --stages 2 --memory 24GB -c 8k --users 4"},
         {"The commands that start vLLM on two nodes",
          "plan r.yml --stages 2 --devices-per-host 1 --memory 80GB -c 8k --format vllm-serve"},
         {"Megatron's layout, from a profile of training",
          "plan r.yml --stages 4 --memory 80GB --format megatron"}},
        "--stages --cluster --memory --bandwidth --devices-per-host --format --html --emit "
        "--prompt --gen --context --users --max-ttft --max-tpot --request-rate --schedule "
        "--global-batch"}},
      {"shardprof verify",
       {{{"Run two stages on this machine", "verify r.yml --stages 2"},
         {"Run a plan that was saved as JSON", "verify --plan plan.json --html run.html"},
         {"Measure a server that is running", "verify r.yml --server http://localhost:8000"}},
        "--stages --cluster --memory --plan --against --format --html --prompt --gen --users "
        "--text "
        "--server --request-rate --devices"}},
      {"shardprof show",
       {{{"Print the table again", "show r.yml"},
         {"Draw the profile", "show r.yml --html report.html"}}}},
      {"shardprof compare",
       {{{"Fail if a layer has become 10% slower or larger",
          "compare before.yml after.yml --fail-over 10%"},
         {"Set three quantisations side by side", "compare q4.yml q6.yml q8.yml"}}}},
      {"shardprof trace",
       {{{"The most expensive operators", "trace run.pt.trace.json.gz"},
         {"All of them, for another program", "trace run.json --format json"}}}},
      {"shardprof merge",
       {{{"Join two halves", "merge first.yml second.yml -o r.yml"},
         {"Add to a file that exists", "merge more.yml -o r.yml"}}}},
      {"shardprof export",
       {{{"One TorchScript file", "export google/vit-base-patch16-224 -o vit.pt"},
         {"A language model's layers, for a machine without Python",
          "export OWNER/MODEL --generation -o layers"}}}},
      {"shardprof split",
       {{{"See where a model can be cut", "split model.pt --list"},
         {"Cut it into blocks", "split model.pt -s 3,224,224 -o layers"}}}},
      {"shardprof layers",
       {{{"All the layers", "layers r.yml -o layers"},
         {"Those of one stage", "layers r.yml -l 1 -L 24 -o first"}}}},
      {"shardprof convert",
       {{{"PipeEdge's models file", "convert models -i r.yml"},
         {"Its device types file", "convert device-types board -i r.yml -dtm 2048 -dtb 1000"}}}},
      {"shardprof doctor",
       {{{"Check the installation", "doctor"},
         {"Check the readings of a GPU too", "doctor --selftest -d cuda"}}}},
      {"shardprof cache",
       {{{"List the cached models", "cache"}, {"Remove those of one name", "cache clear vit"}}}},
      {"shardprof reference",
       {{{"Completions for bash", "reference bash"}, {"The man page", "reference man"}}}},
  };
  return all;
}

/// A command that is not here comes last.
constexpr std::array<std::pair<const char*, const char*>, 4> tasks{{
    {"Get an answer in one command", "tune"},
    {"Measure, plan and check a split", "profile fleet plan verify"},
    {"Read results", "show compare trace merge"},
    {"Prepare models and files", "export split layers convert"},
}};

bool is_among(const std::string& word, const char* words) {
  return std::ranges::count(split(words, ' '), word) > 0;
}

FlagEntry describe_flag(const CLI::Option& option) {
  FlagEntry entry{.help = option.get_description(),
                  .fallback = option.get_default_str(),
                  .repeats = option.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll};
  entry.group = option.get_group();
  for (const std::string& name : option.get_snames()) entry.names.push_back("-" + name);
  for (const std::string& name : option.get_lnames()) entry.names.push_back("--" + name);
  if (option.get_expected_max() == 0) return entry;
  entry.choices = choices_of(option);
  entry.value = entry.choices.empty() ? option.get_type_name() : join(entry.choices, "|");
  entry.takes_path = entry.value == "FILE" || entry.value == "DIR" || entry.value == "PATH";
  if (option.get_positional()) {
    entry.is_optional = !option.get_required();
    if (entry.choices.empty()) entry.value = option.get_name();
  }
  return entry;
}

/// Sections of names with their meanings, in two columns.
class HelpPage {
 public:
  explicit HelpPage(const Style& style)
      : style_(style), width_(std::clamp(style.columns > 0 ? style.columns : 100, 60, 100)) {}

  void add(const std::string& title, const std::string& name, const std::string& meaning) {
    auto section = std::ranges::find(sections_, title, &std::pair<std::string, std::string>::first);
    if (section == sections_.end()) section = sections_.insert(section, {title, ""});
    std::string line = "  " + name;
    const std::size_t indent = name.starts_with('-') ? 30 : 14;
    const auto end_line = [&] { section->second += std::exchange(line, "") + "\n"; };
    if (line.size() + 2 > indent) end_line();
    for (const std::string& word : split(meaning, ' ')) {
      if (line.size() > indent && line.size() + 1 + word.size() > width_) end_line();
      line.resize(std::max(line.size() + 1, indent), ' ');
      line += word;
    }
    end_line();
  }

  std::string text() const {
    return join(sections_, "", [&](const auto& section) {
      return "\n" + style_.bold(section.first + ":") + "\n" + section.second;
    });
  }

 private:
  Style style_;
  std::size_t width_;
  std::vector<std::pair<std::string, std::string>> sections_;
};

void add_commands(HelpPage& page, const CommandEntry& entry, bool is_program) {
  std::vector<std::pair<std::string, std::string>> left = entry.commands;
  for (const auto& [title, names] : tasks) {
    for (const std::string& name : split(is_program ? names : "", ' ')) {
      const auto found = std::ranges::find(left, name, &std::pair<std::string, std::string>::first);
      if (found == left.end()) continue;
      page.add(title, name, found->second);
      left.erase(found);
    }
  }
  for (const auto& [name, help] : left)
    page.add(is_program ? "Look after the installation" : "Commands", name, help);
}

/// Many choices read better in the text than beside the name.
void add_flag_to(HelpPage& page, const std::string& title, FlagEntry flag) {
  constexpr std::size_t longest_value = 16;
  std::string meaning = flag.meaning();
  if (!flag.choices.empty() && flag.value.size() > longest_value) {
    meaning += ". One of " + join(flag.choices, ", ");
    flag.value = "NAME";
  }
  page.add(title, flag.usage(), meaning);
}

}  // namespace

CommandEntry describe_command(const CLI::App& app, const std::string& path) {
  CommandEntry entry{path, app.get_description()};
  for (const CLI::Option* option : app.get_options())
    (option->get_positional() ? entry.arguments : entry.flags).push_back(describe_flag(*option));
  for (const CLI::App* command : app.get_subcommands({}))
    entry.commands.emplace_back(command->get_name(), command->get_description());
  return entry;
}

std::string help_text(const CLI::App& program, bool has_all, const Style& style) {
  const CLI::App* app = &program;
  std::string path = program.get_name();
  while (!app->get_subcommands().empty()) {
    app = app->get_subcommands().front();
    path += " " + app->get_name();
  }
  const CommandEntry entry = describe_command(*app, path);
  const Guide guide = guides().contains(path) ? guides().at(path) : Guide();
  std::string text = fmt::format("{}\n\n{} {}\n", entry.help, style.bold("Usage:"), entry.usage());
  if (!guide.examples.empty()) text += "\n" + style.bold("Examples:") + "\n";
  for (const auto& [purpose, command] : guide.examples)
    text += fmt::format("  # {}\n  {}\n", purpose, style.cyan("shardprof " + std::string(command)));

  HelpPage page(style);
  add_commands(page, entry, app == &program);
  for (const FlagEntry& argument : entry.arguments) add_flag_to(page, "Arguments", argument);
  int left_out = 0;
  for (const FlagEntry& flag : entry.flags) {
    if (flag.asks_for_help()) continue;
    if (has_all || *guide.common_flags == 0 || is_among(flag.names.back(), guide.common_flags)) {
      add_flag_to(page, flag.group == "OPTIONS" ? "Flags" : flag.group, flag);
    } else {
      ++left_out;
    }
  }
  text += page.text();
  if (left_out > 0) text += fmt::format("\n`{} --help-all` lists {} more flags.\n", path, left_out);
  if (!entry.commands.empty()) text += fmt::format("\n`{} COMMAND --help` tells more.\n", path);
  return text;
}

}  // namespace shardprof::cli
