#include "orchestrator/model/cache.hpp"

#include <fmt/format.h>

#include "orchestrator/commands/commands.hpp"
#include "orchestrator/io/numbers.hpp"
#include "orchestrator/terminal/table.hpp"

namespace shardprof {

int run(const CacheCommand& command, Console& console) {
  std::vector<CacheEntry> entries = cache_entries();
  std::erase_if(entries, [&](const CacheEntry& entry) {
    return entry.model.find(command.matching) == std::string::npos;
  });
  if (entries.empty() && !command.matching.empty()) {
    throw Error("no cached model has '" + command.matching +
                "' in its name; see `shardprof cache`");
  }
  Table table(
      {{"model"}, {"layers", Table::Look::number}, {"size", Table::Look::number}, {"options"}});
  double bytes = 0;
  for (const CacheEntry& entry : entries) {
    bytes += static_cast<double>(entry.bytes);
    if (command.clear) remove_cache_entry(entry);
    table.add({entry.model.empty() ? "(unfinished)" : entry.model, std::to_string(entry.layers),
               format_bytes(static_cast<double>(entry.bytes)), entry.options});
  }
  if (!command.clear && !entries.empty()) print_result(table.render(Style::of(STDOUT_FILENO)));
  console.note(fmt::format("{}{} {}, {}, in {}", command.clear ? "removed " : "", entries.size(),
                           entries.size() == 1 ? "entry" : "entries", format_bytes(bytes),
                           cache_folder().string()));
  return 0;
}

}  // namespace shardprof
