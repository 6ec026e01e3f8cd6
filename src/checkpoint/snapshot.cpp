#include "checkpoint/snapshot.h"

#include <ATen/ATen.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/parallel.h"
#include "shardwright/base/rows.h"

namespace shardwright::checkpoint {
namespace {

/// torch rounds pinned allocations up to a power of two, so one large buffer could waste half.
constexpr int64_t kChunkBytes = 64 << 20;
constexpr int64_t kAlignment = 64;
constexpr int64_t kBytesPerThread = 1 << 20;

/// Page faults are most of the first snapshot's time, and huge pages make them few.
void advise_huge_pages([[maybe_unused]] const at::Tensor& chunk) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePageBytes = 2 << 20;
  void* start = chunk.data_ptr();
  size_t length = chunk.nbytes();
  if (std::align(kHugePageBytes, kHugePageBytes, start, length) != nullptr) {
    ::madvise(start, length / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
  }
#endif
}

std::vector<c10::Device> devices_of(const std::vector<std::vector<at::Tensor>*>& lists) {
  std::vector<c10::Device> devices;
  for (const auto* list : lists) {
    for (const at::Tensor& tensor : *list) {
      const bool known = std::count(devices.begin(), devices.end(), tensor.device()) > 0;
      if (!tensor.is_cpu() && !known) devices.push_back(tensor.device());
    }
  }
  return devices;
}

}  // namespace

SnapshotBuffer::InFlight SnapshotBuffer::capture(
    const std::vector<std::vector<at::Tensor>*>& lists) {
  finish();
  const std::vector<c10::Device> devices = devices_of(lists);
  if (!devices.empty() && !pinned_) {
    pinned_ = true;
    chunks_.clear();
  }
  cursor_ = 0;
  std::vector<Copy> copies;
  for (auto* list : lists) {
    const int64_t begin = cursor_ = ceil_div(cursor_, kAlignment) * kAlignment;
    for (const at::Tensor& source : *list) {
      for (int64_t done = 0; done < source.numel(); done += copies.back().to.numel()) {
        const at::Tensor room = take(source.numel() - done);
        copies.push_back({room, source.narrow(0, done, room.numel())});
      }
    }
    *list = taken_since(begin);
  }
  for (const c10::Device device : devices) {
    if (!streams_.contains(device)) streams_[device] = Stream::ordinary(device);
    streams_[device].wait(Stream::current(device));
  }
  run(copies);

  InFlight in_flight;
  for (const c10::Device device : devices) {
    in_flight.device = device;
    in_flight.done.push_back(streams_[device].record());
  }
  return in_flight;
}

void SnapshotBuffer::finish() {
  if (sources_.empty()) return;
  for (const auto& [device, stream] : streams_) Stream::current(device).wait(stream);
  sources_.clear();
}

at::Tensor SnapshotBuffer::take(int64_t nbytes) {
  if (cursor_ / kChunkBytes == std::ssize(chunks_)) {
    chunks_.push_back(at::empty({kChunkBytes}, at::dtype(at::kByte).pinned_memory(pinned_)));
    if (!pinned_) advise_huge_pages(chunks_.back());
  }
  const int64_t start = cursor_ % kChunkBytes;
  at::Tensor room = chunks_[cursor_ / kChunkBytes].slice(0, start, start + nbytes);
  cursor_ += room.numel();
  return room;
}

std::vector<at::Tensor> SnapshotBuffer::taken_since(int64_t begin) const {
  std::vector<at::Tensor> stretches;
  for (; begin < cursor_; begin += stretches.back().numel()) {
    const int64_t start = begin % kChunkBytes;
    stretches.push_back(chunks_[begin / kChunkBytes].slice(0, start, start + cursor_ - begin));
  }
  return stretches;
}

void SnapshotBuffer::run(const std::vector<Copy>& copies) {
  // The device's copies go first, to overlap with the host's.
  for (const Copy& copy : copies) {
    if (copy.from.is_cpu()) continue;
    const auto copying = streams_.at(copy.from.device()).use();
    copy.to.copy_(sources_.emplace_back(copy.from), /*non_blocking=*/true);
  }
  for (const Copy& copy : copies) {
    if (!copy.from.is_cpu()) continue;
    auto* to = copy.to.mutable_data_ptr<uint8_t>();
    const auto* from = copy.from.const_data_ptr<uint8_t>();
    parallel_for(copy.to.numel(), kBytesPerThread, [&](int64_t begin, int64_t end) {
      std::memcpy(to + begin, from + begin, end - begin);
    });
  }
}

}  // namespace shardwright::checkpoint
