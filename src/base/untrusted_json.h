#pragma once

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "base/check.h"

namespace shardwright {

/// Parses text from a file. Deep nesting is refused first, since copying or printing a value
/// recurses. (The parser's own callback could do that, but takes quadratic time.)
inline nlohmann::json parse_json(std::string_view text, int max_depth) {
  int64_t depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      quoted = !quoted;
    } else if (quoted) {
      if (letter == '\\') ++i;
    } else if (letter == '[' || letter == '{') {
      if (++depth > max_depth) fail("its JSON is nested more than {} deep", max_depth);
    } else if (letter == ']' || letter == '}') {
      --depth;
    }
  }
  return nlohmann::json::parse(text);
}

inline int64_t whole_number(const nlohmann::json& value) {
  if (!value.is_number_unsigned() || value.get<int64_t>() < 0) {
    fail("{} is not a whole number", value.dump());
  }
  return value.get<int64_t>();
}

/// A shape whose size in bytes cannot overflow, for any dtype.
inline std::vector<int64_t> parse_shape(const nlohmann::json& extents) {
  if (!extents.is_array()) fail("the shape {} is not a list", extents.dump());
  std::vector<int64_t> shape;
  int64_t bound = sizeof(double);
  for (const auto& extent : extents) {
    shape.push_back(whole_number(extent));
    if (__builtin_mul_overflow(bound, std::max<int64_t>(shape.back(), 1), &bound)) {
      fail("the shape {} is too large", extents.dump());
    }
  }
  return shape;
}

}  // namespace shardwright
