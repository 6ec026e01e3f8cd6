#include "stand_in/device/races.h"

#include <sstream>

namespace stand_in {

void History::report(const Touch& earlier, const Touch& later) {
  std::ostringstream text;
  const auto describe = [&](const Touch& touch) {
    text << touch.name << (touch.writes ? " writes" : " reads") << " on stream " << touch.stream;
  };
  text << "RACE: ";
  describe(later);
  text << " while ";
  describe(earlier);
  text << (earlier.of_freed_tensor ? ": the allocator reused the block (record_stream missing?)"
                                   : ": one tensor (wait missing?)");
  report_fault(text.str());
}

History::Spans::iterator History::split_at(uintptr_t address) {
  return spans_.try_emplace(address, std::prev(spans_.upper_bound(address))->second).first;
}

void History::add(const Work& work, size_t stream, const Clock& clock) {
  bool reported = false;
  for (const auto& [address, bytes, writes] : work.accesses) {
    if (bytes == 0) continue;
    if (!reported && is_device_memory(address) && !is_allocated(address)) {
      reported = true;
      report_fault(work.name + " touches memory that has been freed");
    }
    const Touch touch{work.name, stream, clock.at(stream), writes};
    const auto first = split_at(reinterpret_cast<uintptr_t>(address));
    const auto end = split_at(first->first + bytes);
    for (auto span = first; span != end; ++span) {
      for (const Touch& earlier : span->second) {
        if (reported || !(writes || earlier.writes)) continue;
        reported = earlier.tick > clock.at(earlier.stream);
        if (reported) report(earlier, touch);
      }
      std::erase_if(span->second, [&](const Touch& earlier) {
        return touch.writes || (!earlier.writes && earlier.stream == stream);
      });
      span->second.push_back(touch);
    }
    if (writes) spans_.erase(std::next(first), end);
  }
}

void History::note_allocation(const void* address, size_t bytes) {
  const auto first = split_at(reinterpret_cast<uintptr_t>(address));
  const auto end = split_at(first->first + bytes);
  for (auto span = first; span != end; ++span) {
    for (Touch& touch : span->second) touch.of_freed_tensor = true;
  }
}

}  // namespace stand_in
