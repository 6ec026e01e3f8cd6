#pragma once

#include <nlohmann/json.hpp>

#include "base/timeline.h"

/// Ranges in Chrome's trace event format, which Perfetto reads. Each rank is a process.
namespace shardwright {

/// Times count from `origin`. It blocks until the device has passed every range.
void append_trace_events(const std::vector<Range>& ranges, const Event& origin, int rank,
                         nlohmann::json& events);

/// One rank's share of a trace's text.
std::string trace_part(nlohmann::json events, int rank);
std::string join_trace_parts(const std::vector<std::string>& parts);

}  // namespace shardwright
