#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <functional>
#include <future>

namespace shardwright {

/// Gives a store's requests a deadline. Most of TCPStore's have none, and on a cut link they block
/// until the kernel gives the connection up. One thread at a time.
class BoundedStore {
 public:
  /// It may outlive the call that makes it, so it captures by value.
  using Request = std::function<std::string(c10d::Store&)>;

  BoundedStore(c10::intrusive_ptr<c10d::Store> store, std::chrono::milliseconds limit)
      : store_(std::move(store)), limit_(limit) {}

  /// Throws CommError if the store fails or is silent for the limit. After that it throws at once,
  /// until a silent store has answered after all.
  std::string ask(Request request);
  /// Empty if the key is not there.
  std::string read(const std::string& key);
  void write(const std::string& key, const std::string& value);
  /// Over a connection of its own: a store's client serves one thread's request at a time.
  BoundedStore clone(std::chrono::milliseconds limit);

 private:
  c10::intrusive_ptr<c10d::Store> store_;
  std::chrono::milliseconds limit_;
  std::future<std::string> answer_;
  std::string failure_;
};

}  // namespace shardwright
