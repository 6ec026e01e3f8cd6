#include "comm/bounded_store.h"

#include <thread>

#include "base/check.h"

namespace shardwright {

std::string BoundedStore::ask(Request request) {
  const auto has_answered = [&](std::chrono::milliseconds within) {
    return answer_.wait_for(within) == std::future_status::ready;
  };
  const char* const silent = "the job's store does not answer";
  if (!failure_.empty()) throw CommError(failure_);
  if (answer_.valid() && !has_answered({})) throw CommError(silent);

  std::packaged_task<std::string()> task(
      [store = store_, request = std::move(request)] { return request(*store); });
  answer_ = task.get_future();
  std::thread asker(std::move(task));
  if (!has_answered(limit_)) {
    asker.detach();
    throw CommError(silent);
  }
  asker.join();
  try {
    return answer_.get();
  } catch (const std::exception& error) {
    failure_ = "the job's store has gone: " + message_of(error);
    throw CommError(failure_);
  }
}

std::string BoundedStore::read(const std::string& key) {
  return ask([key](c10d::Store& store) {
    return store.check({key}) ? store.get_to_str(key) : std::string();
  });
}

void BoundedStore::write(const std::string& key, const std::string& value) {
  ask([key, value](c10d::Store& store) {
    store.set(key, value);
    return std::string();
  });
}

BoundedStore BoundedStore::clone(std::chrono::milliseconds limit) {
  const auto copy = std::make_shared<c10::intrusive_ptr<c10d::Store>>();
  ask([copy](c10d::Store& store) {
    *copy = store.clone();
    return std::string();
  });
  return {std::move(*copy), limit};
}

}  // namespace shardwright
