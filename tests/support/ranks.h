#pragma once

#include "shardwright/comm/device_mesh.h"

namespace shardwright::testing {

/// The job of a test program that runs as several ranks (`--ranks N`, and `--device cuda` to put
/// them all on the first GPU). Every rank runs every test.
const World& world();

/// One dimension of shards over all ranks.
const DeviceMesh& flat_mesh();

}  // namespace shardwright::testing
