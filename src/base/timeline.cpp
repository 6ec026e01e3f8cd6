#include "base/timeline.h"

#include <atomic>

#include "base/check.h"
#include "base/device_graph.h"

namespace shardwright {
namespace {

std::atomic<Timeline*> active{nullptr};
thread_local int depth_beside_compute = 0;

}  // namespace

Timeline::Timeline(c10::Device device) : device_(device) {
  Timeline* none = nullptr;
  if (!active.compare_exchange_strong(none, this)) fail("this process has a Timeline already");
}

Timeline::~Timeline() {
  active = nullptr;
}

std::vector<Range> Timeline::take() {
  const std::lock_guard lock(mutex_);
  return std::exchange(ranges_, {});
}

bool Timeline::keeps(Activity activity) const {
  if (is_recording_graph()) return false;
  return activity == Activity::wait ? depth_beside_compute == 0 : keeps_everything_;
}

bool Span::is_wanted(Activity activity) {
  const Timeline* timeline = active;
  return timeline != nullptr && timeline->keeps(activity);
}

Span::Span(Activity activity, std::string_view name) {
  const Timeline* timeline = active;
  if (timeline == nullptr || !timeline->keeps(activity)) return;
  open_ = Range{activity, std::string(timeline->keeps_everything_ ? name : ""),
                Stream::current(timeline->device_).record_time()};
}

Span& Span::operator=(Span&& other) noexcept {
  end();
  open_ = std::exchange(other.open_, std::nullopt);
  return *this;
}

void Span::end() noexcept {
  std::optional<Range> range = std::exchange(open_, std::nullopt);
  Timeline* timeline = active;
  if (!range || timeline == nullptr) return;
  try {
    range->end = Stream::current(timeline->device_).record_time();
    const std::lock_guard lock(timeline->mutex_);
    timeline->ranges_.push_back(std::move(*range));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // A device that has failed says so again at its next use.
  }
}

BesideCompute::BesideCompute() {
  ++depth_beside_compute;
}

BesideCompute::~BesideCompute() {
  --depth_beside_compute;
}

double seconds_waited(const std::vector<Range>& ranges) {
  double seconds = 0;
  for (const Range& range : ranges) {
    if (range.activity == Activity::wait) seconds += range.end.seconds_since(range.start);
  }
  return seconds;
}

}  // namespace shardwright
