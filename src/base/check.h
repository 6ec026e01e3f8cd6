#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <utility>

#include "shardwright/base/error.h"

namespace shardwright {

/// Throws an `E` with a formatted message.
template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace shardwright
