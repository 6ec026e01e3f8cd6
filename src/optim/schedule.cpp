#include "shardwright/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/check.h"

namespace shardwright {

Schedule::Kind Schedule::kind_named(std::string_view name) {
  if (name == "cosine") return Kind::cosine;
  if (name == "linear") return Kind::linear;
  if (name == "constant") return Kind::constant;
  fail<InputError>("there is no schedule '{}': choose cosine, linear or constant", name);
}

double Schedule::factor(int64_t steps_done) const {
  const auto done = static_cast<double>(steps_done);
  if (steps_done < warmup_steps) return done / static_cast<double>(warmup_steps);
  if (kind == Kind::constant) return 1;
  const auto decay_steps = static_cast<double>(std::max<int64_t>(1, total_steps - warmup_steps));
  const double progress = std::min(1.0, (done - static_cast<double>(warmup_steps)) / decay_steps);
  const double left =
      kind == Kind::linear ? 1 - progress : (1 + std::cos(std::numbers::pi * progress)) / 2;
  return final_factor + (1 - final_factor) * left;
}

}  // namespace shardwright
