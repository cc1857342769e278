#include <unistd.h>

#include <array>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/doctor/checks.hpp"
#include "orchestrator/doctor/selftest.hpp"
#include "orchestrator/io/json.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {

int run(const DoctorCommand& command, Console& console) {
  constexpr std::array words{"ok", "warning", "failed"};
  catch_signals();
  std::vector<Finding> findings = check_installation(command.device, command.libraries);
  const auto has_failed = [&] {
    return std::ranges::count(findings, Finding::Status::failed, &Finding::status) > 0;
  };
  if (command.selftest && !has_failed()) {
    console.note("measuring a known model");
    std::ranges::move(
        run_selftest(command.device.empty() ? "cpu" : command.device, command.libraries),
        std::back_inserter(findings));
  }
  Table table({{"check"}, {"status"}, {"found"}});
  Json checks = Json::array();
  for (const auto& [topic, status, text] : findings) {
    const char* word = words.at(static_cast<std::size_t>(status));
    table.add({topic, word, text});
    checks.push_back({{"check", topic}, {"status", word}, {"found", text}});
  }
  print_result(command.format == "json" ? json_text({{"checks", checks}})
                                        : table.render(Style::of(STDOUT_FILENO)));
  if (command.selftest)
    console.note("to report a fault, send all of this to shardprof's maintainers");
  return has_failed() ? 1 : 0;
}

}  // namespace shardprof
