#pragma once

#include <fstream>
#include <unistd.h>

#include "orchestrator/base/files.hpp"

namespace shardprof {

/// A folder for one test's files.
class ScratchFolder : public StagingFolder {
 public:
  ScratchFolder()
      : StagingFolder(fs::temp_directory_path() /
                      ("shardprof-test-" + std::to_string(::getpid()))) {}

  fs::path write(const fs::path& name, const std::string& text) const {
    fs::path file = path() / name;
    create_folder(file.parent_path());
    std::ofstream(file) << text;
    return file;
  }
};

}  // namespace shardprof
