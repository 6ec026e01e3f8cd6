#pragma once

#include <functional>
#include <string_view>

namespace shardwright {

enum class LogLevel { info, warning };

using LogSink = std::function<void(LogLevel, std::string_view)>;

/// Sends this process's messages to `sink`. An empty sink restores the default, standard error.
void set_log_sink(LogSink sink);

/// Safe on any thread; the sink sees one message at a time.
void log_info(std::string_view message);
void log_warning(std::string_view message);

}  // namespace shardwright
