#include "shardwright/base/log.h"

#include <iostream>
#include <mutex>
#include <string>

namespace shardwright {
namespace {

std::mutex sink_mutex;
LogSink current_sink;

void emit(LogLevel level, std::string_view message) {
  const std::lock_guard lock(sink_mutex);
  if (current_sink) return current_sink(level, message);
  const std::string prefix =
      level == LogLevel::warning ? "shardwright: warning: " : "shardwright: ";
  std::cerr << prefix + std::string(message) + '\n';
}

}  // namespace

void set_log_sink(LogSink sink) {
  const std::lock_guard lock(sink_mutex);
  current_sink = std::move(sink);
}

void log_info(std::string_view message) {
  emit(LogLevel::info, message);
}

void log_warning(std::string_view message) {
  emit(LogLevel::warning, message);
}

}  // namespace shardwright
