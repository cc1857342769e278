// The flags and their help are in headers that only this file includes, as CLI11 is slow to
// compile.
#include "orchestrator/cli/command_line.hpp"

#include "orchestrator/cli/describe_flags.hpp"
#include "orchestrator/cli/plan_flags.hpp"
#include "orchestrator/cli/results_flags.hpp"

namespace shardprof {
namespace {

using cli::define;
using cli::finish;
using cli::Texts;

/// Checks the options against each other, and fills in those that follow from others.
template <typename AnyCommand>
void finish(CLI::App& /*app*/, AnyCommand& /*command*/) {}

template <typename Options>
void add_command(CLI::App& app, const char* name, const char* help, Command& chosen) {
  const auto options = std::make_shared<Options>();
  CLI::App* command = app.add_subcommand(name, help);
  define(*command, *options);
  command->callback([command, options, &chosen] {
    finish(*command, *options);
    chosen = *options;
  });
}

void add_reference(CLI::App& app, Command& chosen) {
  static const std::map<std::string, std::string (*)(const Reference&)> forms{
      {"markdown", markdown_reference},
      {"man", man_page},
      {"bash", bash_completions},
      {"zsh", zsh_completions}};
  CLI::App* command =
      app.add_subcommand("reference", "Print every command's flags, or completions for a shell");
  const CLI::Option* form = command->add_option("form", "What to print")
                                ->type_name("TEXT")
                                ->required()
                                ->check(CLI::IsMember(forms));
  command->callback([&app, &chosen, form] {
    Reference reference;
    cli::describe_commands(app, app.get_name(), reference);
    chosen = PrintCommand{forms.at(form->as<std::string>())(reference)};
  });
}

}  // namespace

Command parse_command_line(const Texts& arguments) {
  CLI::App app("Profiles a neural network layer by layer, for splitting it across devices.",
               "shardprof");
  app.set_version_flag("--version", "", "Print the versions of shardprof and LibTorch");
  app.require_subcommand(0, 1);
  app.option_defaults()->take_last();
  Command chosen;
  add_command<ProfileCommand>(app, "profile", "Measure each layer's time and memory", chosen);
  add_command<FleetCommand>(app, "fleet",
                            "Profile several hosts and their links, under mpirun or srun", chosen);
  add_command<ShowCommand>(app, "show", "Print a results file", chosen);
  add_command<CompareCommand>(app, "compare", "Find what has changed between two results files",
                              chosen);
  add_command<TraceCommand>(app, "trace", "Total the operators of a Chrome trace", chosen);
  add_command<MergeCommand>(app, "merge", "Join partial results files", chosen);
  add_command<PlanCommand>(app, "plan", "Find the partition with the fastest slowest stage",
                           chosen);
  add_command<VerifyCommand>(app, "verify", "Run a plan as a pipeline, here or under mpirun",
                             chosen);
  add_command<ConvertCommand>(app, "convert", "Write the input of another scheduler", chosen);
  add_command<ExportCommand>(app, "export", "Turn a Python model into TorchScript", chosen);
  add_command<SplitCommand>(app, "split", "Cut a TorchScript model into layer files", chosen);
  add_command<CacheCommand>(app, "cache", "List or clear the models that profile has cached",
                            chosen);
  add_command<DoctorCommand>(app, "doctor", "Check the installation and the machine", chosen);
  add_reference(app, chosen);
  try {
    const Texts words = cli::with_long_flags(arguments);
    app.parse(Texts(words.rbegin(), words.rend()));
  } catch (const CLI::CallForVersion&) {
    return VersionCommand{};
  } catch (const CLI::CallForHelp&) {
    return PrintCommand{app.help()};
  } catch (const CLI::ParseError& error) {
    const std::string command =
        app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
    throw UsageError(std::string(error.what()) + "; see `shardprof " + command + "--help`");
  }
  if (app.get_subcommands().empty()) throw UsageError("name a command; see `shardprof --help`");
  return chosen;
}

}  // namespace shardprof
