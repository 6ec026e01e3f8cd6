#pragma once

#include <algorithm>
#include <cstdint>
#include <map>

#include "stand_in/device/device.h"

namespace stand_in {

/// For each stream, how much of its work is sure to be done.
class Clock {
 public:
  uint64_t at(size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }

  void tick(size_t stream) {
    ticks_.resize(std::max(ticks_.size(), stream + 1));
    ++ticks_[stream];
  }

  void join(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (size_t i = 0; i < ticks_.size(); ++i) ticks_[i] = std::max(ticks_[i], other.at(i));
  }

  bool covers(const Clock& other) const {
    for (size_t i = 0; i < other.ticks_.size(); ++i) {
      if (other.ticks_[i] > at(i)) return false;
    }
    return true;
  }

 private:
  std::vector<uint64_t> ticks_;
};

/// Who last touched each byte. Reports a touch that its stream's clock does not put after them.
class History {
 public:
  void add(const Work& work, size_t stream, const Clock& clock);
  void note_allocation(const void* address, size_t bytes);

 private:
  struct Touch {
    std::string name;
    size_t stream;
    uint64_t tick;
    bool writes;
    bool of_freed_tensor = false;
  };
  /// From each key up to the next: the last write, and each stream's last read since.
  using Spans = std::map<uintptr_t, std::vector<Touch>>;

  Spans::iterator split_at(uintptr_t address);
  static void report(const Touch& earlier, const Touch& later);

  Spans spans_{{0, {}}};
};

}  // namespace stand_in
