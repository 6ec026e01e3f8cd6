#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace shardwright {

/// Runs `body(begin, end)` over parts of [0, count), of at least about `grain`, on torch's threads.
///
/// Use it in place of at::parallel_for, which is an OpenMP region in the caller's code: that is
/// serial without -fopenmp, and under Clang starts a second thread pool beside torch's.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace shardwright
