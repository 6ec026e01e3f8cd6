// Any text is refused with an UnreadableError, or gives a manifest that is safe to plan from.

#include <cstdlib>

#include "checkpoint/manifest.h"

namespace shardwright::checkpoint {
namespace {

void require(bool condition) {
  if (!condition) std::abort();
}

void check(const Manifest& manifest) {
  for (const TensorRecord& tensor : manifest.tensors) {
    int64_t next = 0;
    for (const Slice& slice : tensor.cut.slices({0, row_count(tensor.info.shape)})) {
      require(slice.rows.begin == next && slice.rows == tensor.cut.rows_in(slice.part));
      require(manifest.parts.at(slice.part).model.size > 0);
      next = slice.rows.end;
    }
    require(next == row_count(tensor.info.shape));
  }
  const std::string text = format_manifest(manifest);
  require(format_manifest(parse_manifest(text, "")) == text);
}

void try_text(const std::string& text) {
  Manifest manifest;
  try {
    manifest = parse_manifest(text, "");
  } catch (const UnreadableError&) {
    return;
  }
  check(manifest);
}

}  // namespace
}  // namespace shardwright::checkpoint

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace shardwright::checkpoint;
  const std::string text(reinterpret_cast<const char*>(data), size);
  try_text(text);
  // With a checksum that matches, so that changes reach the checks behind it.
  try_text(seal_manifest(text.substr(0, text.rfind(",\n\"checksum\""))));
  return 0;
}
