#include "base/chrome_trace.h"

#include <set>

#include "base/check.h"

namespace shardwright {
namespace {

using nlohmann::json;

/// Lanes of transfers are numbered from here, after those of compute.
constexpr int kFirstTransferLane = 100;

struct Slice {
  const Range* range;
  int64_t start;  ///< in microseconds
  int64_t end;
};

std::string category_of(Activity activity) {
  constexpr std::array kNames{"step", "forward", "backward", "optimizer", "wait", "transfer"};
  return kNames.at(static_cast<size_t>(activity));
}

std::string title_of(const Range& range) {
  if (range.activity == Activity::transfer) return range.name;
  return category_of(range.activity) + (range.name.empty() ? "" : " " + range.name);
}

/// A viewer's track holds only slices that nest, so any others go to further lanes.
class Lanes {
 public:
  explicit Lanes(bool may_nest) : may_nest_(may_nest) {}

  /// Slices come in the order of their starts.
  int place(const Slice& slice) {
    for (size_t lane = 0;; ++lane) {
      if (lane == open_ends_.size()) open_ends_.emplace_back();
      std::vector<int64_t>& ends = open_ends_[lane];
      while (!ends.empty() && ends.back() <= slice.start) ends.pop_back();
      if (!ends.empty() && (!may_nest_ || slice.end > ends.back())) continue;
      ends.push_back(slice.end);
      return static_cast<int>(lane);
    }
  }

 private:
  bool may_nest_;
  std::vector<std::vector<int64_t>> open_ends_;
};

json naming(const char* what, int rank, int lane, const std::string& name) {
  return {{"ph", "M"}, {"name", what}, {"pid", rank}, {"tid", lane}, {"args", {{"name", name}}}};
}

}  // namespace

void append_trace_events(const std::vector<Range>& ranges, const Event& origin, int rank,
                         json& events) {
  const auto at = [&](const Event& event) {
    return std::llround(event.seconds_since(origin) * 1e6);
  };
  std::vector<Slice> slices;
  slices.reserve(ranges.size());
  for (const Range& range : ranges) slices.push_back({&range, at(range.start), at(range.end)});
  std::sort(slices.begin(), slices.end(), [](const Slice& a, const Slice& b) {
    return std::pair(a.start, b.end) < std::pair(b.start, a.end);
  });

  Lanes compute(/*may_nest=*/true);
  Lanes transfers(/*may_nest=*/false);
  for (const Slice& slice : slices) {
    const bool is_transfer = slice.range->activity == Activity::transfer;
    // Viewers take the number 0 for no thread at all.
    const int lane =
        is_transfer ? kFirstTransferLane + transfers.place(slice) : 1 + compute.place(slice);
    events.push_back({{"ph", "X"},
                      {"name", title_of(*slice.range)},
                      {"cat", category_of(slice.range->activity)},
                      {"pid", rank},
                      {"tid", lane},
                      {"ts", slice.start},
                      {"dur", slice.end - slice.start}});
  }
}

std::string trace_part(json events, int rank) {
  std::set<int> lanes;
  for (const json& event : events) lanes.insert(event.at("tid").get<int>());
  events.push_back(naming("process_name", rank, 0, fmt::format("rank {}", rank)));
  for (const int lane : lanes) {
    events.push_back(
        naming("thread_name", rank, lane, lane < kFirstTransferLane ? "compute" : "in flight"));
  }
  std::string text;
  for (const json& event : events) text += (text.empty() ? "" : ",\n") + event.dump();
  return text;
}

std::string join_trace_parts(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) {
    if (!part.empty()) text += (text.empty() ? "" : ",\n") + part;
  }
  return "{\"traceEvents\": [\n" + text + "\n]}\n";
}

}  // namespace shardwright
