#pragma once

#include "stand_in/device/device.h"

/// The counts that scripts/stand-in adds up. They go to a file as they come, since a rank ends
/// without running destructors.
namespace stand_in {

/// `launched` is false for the nodes of a graph, which cost the host no launch.
void count_work(const Work& work, bool launched);

/// One more of something that moves nothing, such as a host wait.
void count_event(const char* name, int launches = 0);

}  // namespace stand_in
