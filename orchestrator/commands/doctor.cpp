#include <unistd.h>

#include <array>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/doctor/checks.hpp"
#include "orchestrator/io/json.hpp"
#include "orchestrator/io/signals.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {

int run(const DoctorCommand& command, Console& /*console*/) {
  constexpr std::array words{"ok", "warning", "failed"};
  catch_signals();
  const std::vector<Finding> findings = check_installation(command.device, command.libraries);
  Table table({{"check"}, {"status"}, {"found"}});
  Json checks = Json::array();
  for (const auto& [topic, status, text] : findings) {
    const char* word = words.at(static_cast<std::size_t>(status));
    table.add({topic, word, text});
    checks.push_back({{"check", topic}, {"status", word}, {"found", text}});
  }
  print_result(command.format == "json" ? json_text({{"checks", checks}})
                                        : table.render(Style::of(STDOUT_FILENO)));
  return std::ranges::count(findings, Finding::Status::failed, &Finding::status) > 0 ? 1 : 0;
}

}  // namespace shardprof
