#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "shardwright/base/error.h"

namespace shardwright {

/// Throws an `E` with a formatted message.
template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::vformat(format, fmt::make_format_args(args...)));
}

}  // namespace shardwright
