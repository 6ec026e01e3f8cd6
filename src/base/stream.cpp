#include "shardwright/base/stream.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace shardwright {

void Event::synchronize() const {
  if (event_) event_->synchronize();
}

Stream Stream::current(c10::Device device) {
  Stream stream;
  if (!device.is_cpu())
    stream.stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return stream;
}

Stream Stream::side(c10::Device device) {
  Stream stream;
  if (!device.is_cpu()) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    stream.stream_ = backend.getStreamFromGlobalPool(device, /*isHighPriority=*/true);
  }
  return stream;
}

Event Stream::record() const {
  Event point;
  if (stream_) point.event_.emplace(stream_->device_type()).record(*stream_);
  return point;
}

void Stream::wait(const Event& event) const {
  if (stream_ && event.event_) event.event_->block(*stream_);
}

}  // namespace shardwright
