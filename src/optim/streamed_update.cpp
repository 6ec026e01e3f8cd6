#include "optim/streamed_update.h"

#include <ATen/ATen.h>

#include <deque>

#include "shard/buffer_pool.h"

namespace shardwright {
namespace {

using Member = at::Tensor AdamWSlice::*;

/// The moments come first: they are on the host in any case.
constexpr std::array<Member, 5> kTensors{&AdamWSlice::exp_avg, &AdamWSlice::exp_avg_sq,
                                         &AdamWSlice::weight, &AdamWSlice::gradient,
                                         &AdamWSlice::cast};
constexpr auto kMoments = std::span(kTensors).first<2>();

/// So many elements of any dtype fill whole aligned parts of a slot.
constexpr int64_t kChunkMultiple = 64;

}  // namespace

StreamedUpdate::StreamedUpdate(c10::Device device, int64_t slot_bytes)
    : device_(device),
      slot_bytes_(slot_bytes),
      upload_(Stream::side(device)),
      download_(Stream::side(device)) {
  for (Slot& slot : ring_)
    slot.buffer = at::empty({slot_bytes}, at::device(device).dtype(at::kByte));
  upload_.wait(Stream::current(device));  // which may still be using that memory for something else
}

// The ring's memory goes back to the allocator, which knows nothing of the copies' streams.
StreamedUpdate::~StreamedUpdate() {
  try {
    wait();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The device has failed, or the process is ending.
  }
}

// An empty slice is one chunk, since it counts its steps too.
std::vector<AdamWSlice> StreamedUpdate::cut(const AdamWSlice& slice, Tensors on_host) const {
  int64_t element_bytes = 0;
  for (const Member tensor : on_host) {
    if ((slice.*tensor).defined()) element_bytes += (slice.*tensor).element_size();
  }
  const int64_t most = slot_bytes_ / element_bytes / kChunkMultiple * kChunkMultiple;
  std::vector<AdamWSlice> chunks;
  for (int64_t first = 0; first == 0 || first < slice.weight.numel(); first += most) {
    AdamWSlice& chunk = chunks.emplace_back(slice);
    for (const Member tensor : kTensors) {
      if ((slice.*tensor).defined()) chunk.*tensor = elements(slice.*tensor, first, most);
    }
    if (chunk.rounding) chunk.rounding->first_index += first;
  }
  return chunks;
}

void StreamedUpdate::send(const AdamWSlice& chunk, Tensors on_host, const Norm& norm) {
  const Stream compute = Stream::current(device_);
  Slot& slot = ring_[sent_++ % kSlots];
  AdamWSlice staged = chunk;
  upload_.wait(slot.downloaded);
  {
    const auto uploading = upload_.use();
    Carver carver(slot.buffer);
    for (const Member tensor : on_host) {
      const at::Tensor& home = chunk.*tensor;
      if (!home.defined()) continue;
      staged.*tensor = carver.take(1, home.numel(), home.scalar_type())[0];
      if (tensor != &AdamWSlice::cast) (staged.*tensor).copy_(home, /*non_blocking=*/true);
    }
  }
  compute.wait(upload_);
  adamw_update({&staged, 1}, norm.on_device, norm.max);

  download_.wait(compute);
  const auto downloading = download_.use();
  for (const Member tensor : on_host) {
    const at::Tensor& home = chunk.*tensor;
    if (home.defined() && tensor != &AdamWSlice::gradient)
      home.copy_(staged.*tensor, /*non_blocking=*/true);
  }
  slot.downloaded = download_.record();
}

void StreamedUpdate::update_with_moments_on_host(std::span<const AdamWSlice> slices,
                                                 const Norm& norm) {
  for (const AdamWSlice& slice : slices) {
    std::vector<AdamWSlice> chunks = cut(slice, kMoments);
    for (AdamWSlice& chunk : chunks) {
      if (&chunk != &chunks.back()) chunk.step = chunk.step.clone();  // only the last one counts
      send(chunk, kMoments, norm);
    }
  }
}

void StreamedUpdate::update_on_host(std::span<const AdamWSlice> slices, const Norm& norm) {
  if (slices.empty() || !std::isfinite(norm.on_host.item<float>())) return;
  std::deque<AdamWSlice> chunks;
  for (const AdamWSlice& slice : slices) {
    for (AdamWSlice& chunk : cut(slice, kTensors)) {
      chunks.emplace_back(std::move(chunk)).step = slice.step.clone();
    }
    slice.step.add_(1);
  }
  while (!chunks.empty()) {
    for (int i = 0; i < kSlots && !chunks.empty() && ring_[sent_ % kSlots].downloaded.is_reached();
         ++i) {
      AdamWSlice& chunk = chunks.front();
      chunk.step = at::full({}, chunk.step.item(), at::device(device_).dtype(at::kLong));
      send(chunk, kTensors, norm);
      chunks.pop_front();
    }
    if (chunks.empty()) break;
    adamw_update({&chunks.back(), 1}, norm.on_host, norm.max);
    chunks.pop_back();
  }
  Stream::current(device_).wait(download_);
}

}  // namespace shardwright
