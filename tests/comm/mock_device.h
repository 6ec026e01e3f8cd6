#pragma once

#include <ATen/ATen.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <atomic>
#include <functional>

namespace shardwright::testing {

/// A kind of device whose one stream the test drives. An event is reached as it is recorded, at the
/// stream's `clock`, unless the stream is stuck by then.
class MockDevice final : public c10::impl::DeviceGuardImplInterface {
 public:
  static constexpr c10::DeviceType kType = c10::DeviceType::XLA;

  MockDevice() { slot().store(this); }
  ~MockDevice() override { slot().store(nullptr); }

  static c10::Device device() { return {kType, 0}; }
  static at::Tensor tensor() {
    return at::detail::make_tensor<c10::TensorImpl>(
        c10::Storage(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device())),
        c10::DispatchKeySet(c10::DispatchKey::XLA), c10::scalarTypeToTypeMeta(at::kFloat));
  }

  std::atomic<bool> is_stuck = false;
  double clock_ms = 0;
  mutable std::atomic<int> host_waits = 0;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  c10::Device getDevice() const override { return device(); }
  c10::Device exchangeDevice(c10::Device) const override { return device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  c10::Stream getStream(c10::Device on) const override {
    return c10::Stream(c10::Stream::DEFAULT, on);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
  void record(void** event, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {
    *event = new Point{!is_stuck, clock_ms};
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override { delete point(event); }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return point(event)->is_reached; }
  void synchronizeEvent(void*) const override { ++host_waits; }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    return point(end)->clock_ms - point(start)->clock_ms;
  }

 private:
  struct Point {
    bool is_reached;
    double clock_ms;
  };

  static Point* point(void* event) { return static_cast<Point*>(event); }
  static std::atomic<const c10::impl::DeviceGuardImplInterface*>& slot() {
    return c10::impl::device_guard_impl_registry[static_cast<size_t>(kType)];
  }
};

/// A back end that sends nothing, and tells the test of each call.
class MockBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;

  MockBackend(int rank, int size) : Backend(rank, size) {}

  /// Gets such as "AllReduce with SUM", "allocate 64" and "abort".
  std::function<void(const std::string&)> on_call = [](const std::string&) {};
  std::function<void()> on_wait = [] {};
  bool can_allocate = true;

  // NOLINTNEXTLINE(readability-const-return-type)
  const std::string getBackendName() const override { return "mock"; }
  WorkPtr allreduce(Tensors&, const c10d::AllreduceOptions& options) override {
    return post("AllReduce", options.reduceOp);
  }
  WorkPtr reduce_scatter_tensor_coalesced(Tensors&, Tensors&,
                                          const c10d::ReduceScatterOptions& options) override {
    return post("ReduceScatter", options.reduceOp);
  }
  bool supportsTensorAlloc(c10::DeviceIndex) override { return can_allocate; }
  at::Tensor allocateTensor(long size, at::TensorOptions options) override {
    on_call("allocate " + std::to_string(size));
    return at::empty({size}, options);
  }
  void abort() override { on_call("abort"); }

 private:
  struct MockWork final : c10d::Work {
    explicit MockWork(std::function<void()> action) : on_wait(std::move(action)) {}
    bool wait(std::chrono::milliseconds) override {
      on_wait();
      return true;
    }
    std::function<void()> on_wait;
  };

  WorkPtr post(const std::string& name, const c10d::ReduceOp& op) {
    on_call(name + (op.op_ == c10d::ReduceOp::SUM ? " with SUM" : " with another operation"));
    return c10::make_intrusive<MockWork>(on_wait);
  }
};

}  // namespace shardwright::testing
