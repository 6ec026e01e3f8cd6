#pragma once

#include <cstdint>
#include <string_view>

namespace shardwright {

/// A learning-rate schedule, as transformers defines them: a straight warm-up from 0, then a decay.
struct Schedule {
  enum class Kind { cosine, linear, constant };

  /// Throws InputError for an unknown name.
  static Kind kind_named(std::string_view name);

  Kind kind = Kind::cosine;
  int64_t total_steps = 1;
  int64_t warmup_steps = 0;
  double final_factor = 0;  ///< where the decay ends

  /// The multiple of the peak rate for the step that follows `steps_done` steps.
  double factor(int64_t steps_done) const;
};

}  // namespace shardwright
