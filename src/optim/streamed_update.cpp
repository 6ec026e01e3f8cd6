#include "optim/streamed_update.h"

#include <ATen/ATen.h>

#include "shard/buffer_pool.h"

namespace shardwright {
namespace {

using Member = at::Tensor AdamWSlice::*;

/// The moments come first: they are on the host in any case.
constexpr std::array<Member, 4> kTensors{&AdamWSlice::exp_avg, &AdamWSlice::exp_avg_sq,
                                         &AdamWSlice::weight, &AdamWSlice::gradient};

std::span<const Member> on_host(bool all) {
  return std::span(kTensors).first(all ? 4 : 2);
}

}  // namespace

StreamedUpdate::StreamedUpdate(c10::Device device, int64_t slot_bytes)
    : device_(device),
      slot_bytes_(slot_bytes),
      upload_(Stream::side(device)),
      download_(Stream::side(device)) {
  for (Slot& slot : ring_)
    slot.buffer = at::empty({slot_bytes}, at::device(device).dtype(at::kByte));
}

void StreamedUpdate::cut(const AdamWSlice& slice, bool all_on_host,
                         std::deque<Chunk>& chunks) const {
  const int64_t most = slot_bytes_ / std::ssize(on_host(all_on_host)) / slice.weight.element_size();
  for (int64_t first = 0; first < slice.weight.numel(); first += most) {
    AdamWSlice part = slice;
    for (const Member tensor : kTensors) part.*tensor = elements(slice.*tensor, first, most);
    part.step = slice.step.clone();
    if (part.rounding) part.rounding->first_index += first;
    chunks.push_back({std::move(part), all_on_host});
  }
}

void StreamedUpdate::send(Slot& slot, const Chunk& chunk, const at::Tensor& norm, double max_norm) {
  const Stream compute = Stream::current(device_);
  const AdamWSlice& home = chunk.slice;
  AdamWSlice staged = home;
  upload_.wait(slot.downloaded);
  {
    const auto uploading = upload_.use();
    Carver carver(slot.buffer);
    for (const Member tensor : on_host(chunk.all_on_host)) {
      staged.*tensor = carver.take(1, home.weight.numel(), home.weight.scalar_type())[0];
      (staged.*tensor).copy_(home.*tensor, /*non_blocking=*/true);
    }
  }
  staged.step = at::full({}, home.step.item(), at::device(device_).dtype(at::kLong));
  compute.wait(upload_);
  adamw_update({&staged, 1}, norm, max_norm);

  download_.wait(compute);
  const auto downloading = download_.use();
  for (const Member tensor : on_host(chunk.all_on_host)) {
    if (tensor != &AdamWSlice::gradient)
      (home.*tensor).copy_(staged.*tensor, /*non_blocking=*/true);
  }
  slot.downloaded = download_.record();
}

void StreamedUpdate::run(std::span<const AdamWSlice> moments_on_host,
                         std::span<const AdamWSlice> all_on_host, const at::Tensor& norm,
                         double max_norm) {
  // This also waits for whatever the device was still reading from or writing to the host.
  const at::Tensor host_norm = norm.cpu();
  if (!std::isfinite(host_norm.item<float>())) return;
  std::deque<Chunk> chunks;
  for (const AdamWSlice& slice : moments_on_host) cut(slice, false, chunks);
  for (const AdamWSlice& slice : all_on_host) cut(slice, true, chunks);

  for (size_t sent = 0; !chunks.empty();) {
    const bool host_helps = chunks.back().all_on_host;
    for (int i = 0; i < kSlots && !chunks.empty(); ++i, ++sent, chunks.pop_front()) {
      Slot& slot = ring_[sent % kSlots];
      if (host_helps && !slot.downloaded.is_reached()) break;
      send(slot, chunks.front(), norm, max_norm);
    }
    if (!host_helps || chunks.empty()) continue;
    adamw_update({&chunks.back().slice, 1}, host_norm, max_norm);
    chunks.pop_back();
  }
  download_.record().synchronize();
  for (const auto slices : {moments_on_host, all_on_host}) {
    for (const AdamWSlice& slice : slices) slice.step.add_(1);
  }
}

}  // namespace shardwright
