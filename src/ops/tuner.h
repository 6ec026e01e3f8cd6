#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <mutex>

namespace shardwright::ops {

/// Times the ways to do one thing, the first time that it meets each kind of call, and remembers
/// the fastest. Only that first call waits for the device. Any thread.
class Tuner {
 public:
  /// The seconds that `work` takes on `device`.
  using Timer = std::function<double(at::Device device, const std::function<void()>& work)>;
  /// All that the times depend on.
  using Kind = std::vector<int64_t>;

  struct Candidate {
    std::string name;
    /// Changes nothing that outlives it but its results.
    std::function<std::vector<at::Tensor>()> run;
  };

  struct Contest {
    std::string subject;
    /// The first is trusted. Another that throws, or gives other results, drops out with a warning.
    std::vector<Candidate> candidates;
  };

  static double time_on_stream(at::Device device, const std::function<void()>& work);
  /// Rounds up by at most a quarter. Packed batches seldom repeat a size exactly.
  static int64_t size_class(int64_t size);

  explicit Tuner(Timer timer = time_on_stream) : timer_(std::move(timer)) {}

  /// The index of the fastest candidate. `describe` is called only for a new kind.
  size_t fastest(const Kind& kind, at::Device device, const std::function<Contest()>& describe);

 private:
  double seconds_of(const Candidate& candidate, at::Device device) const;
  size_t measure(const Contest& contest, at::Device device) const;

  Timer timer_;
  std::mutex mutex_;
  std::map<Kind, size_t> winners_;
};

}  // namespace shardwright::ops
