// Cuts one TorchScript model into layer files.
#pragma once

#include "common/manifest.hpp"
#include "common/messages.hpp"

namespace shardprof {

/// Writes the layers into `request.folder`, which must exist, and returns their manifest. Where the
/// inputs are known, the saved layers are run in a chain and must give the model's output.
/// It makes large allocations slower from then on, so time nothing in the same process.
Manifest split_model(const msg::Split& request);

/// Every module of the model, called or not, and whether a cut can be made before it.
msg::ModuleTree list_modules(const msg::ListModules& request);

}  // namespace shardprof
