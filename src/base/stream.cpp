#include "shardwright/base/stream.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace shardwright {

void Event::synchronize() const {
  if (event_) event_->synchronize();
}

double Event::seconds_since(const Event& earlier) const {
  synchronize();
  if (event_ && earlier.event_) return earlier.event_->elapsedTime(*event_) / 1000;
  return std::chrono::duration<double>(host_time_ - earlier.host_time_).count();
}

Stream Stream::current(c10::Device device) {
  Stream stream;
  if (!device.is_cpu())
    stream.stream_ = c10::impl::VirtualGuardImpl(device.type()).getStream(device);
  return stream;
}

Stream Stream::from_pool(c10::Device device, bool is_urgent) {
  Stream stream;
  if (!device.is_cpu()) {
    const c10::impl::VirtualGuardImpl backend(device.type());
    stream.stream_ = backend.getStreamFromGlobalPool(device, is_urgent);
  }
  return stream;
}

Event Stream::record() const {
  Event point;
  if (stream_) point.event_.emplace(stream_->device_type()).record(*stream_);
  return point;
}

Event Stream::record_time() const {
  Event point;
  point.host_time_ = std::chrono::steady_clock::now();
  if (stream_)
    point.event_.emplace(stream_->device_type(), c10::EventFlag::BACKEND_DEFAULT).record(*stream_);
  return point;
}

void Stream::wait(const Event& event) const {
  if (stream_ && event.event_) event.event_->block(*stream_);
}

}  // namespace shardwright
