#include "orchestrator/model/layer_folder.hpp"
#include "tests/fuzz/fuzz.hpp"

void shardprof::check(const std::string& input) {
  require_stable(manifest_text(parse_manifest(input)),
                 [](const std::string& text) { return manifest_text(parse_manifest(text)); });
}
