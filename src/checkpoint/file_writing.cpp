#include "checkpoint/file_writing.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "base/check.h"
#include "checkpoint/checksum.h"

namespace shardwright::checkpoint {
namespace {

using Bytes = std::span<const std::byte>;

std::string block_checksums(const std::vector<at::Tensor>& data, size_t block_bytes) {
  std::string digits;
  std::vector<std::byte> block;  // gathers one that spans several tensors
  for (const at::Tensor& tensor : data) {
    for (Bytes rest = bytes_of(tensor); !rest.empty();) {
      const Bytes next = rest.first(std::min(rest.size(), block_bytes - block.size()));
      rest = rest.subspan(next.size());
      if (next.size() == block_bytes) {
        digits += to_hex(checksum(next));
        continue;
      }
      block.insert(block.end(), next.begin(), next.end());
      if (block.size() < block_bytes) continue;
      digits += to_hex(checksum(block));
      block.clear();
    }
  }
  return block.empty() ? digits : digits + to_hex(checksum(block));
}

/// The bits that are all set in a NaN or an infinity, for each value in a 64-bit word.
uint64_t non_finite_bits(at::ScalarType dtype) {
  switch (dtype) {
    case at::kDouble:
      return 0x7ff0'0000'0000'0000;
    case at::kFloat:
    case at::kComplexFloat:
      return 0x7f80'0000'7f80'0000;
    case at::kBFloat16:
      return 0x7f80'7f80'7f80'7f80;
    case at::kHalf:
      return 0x7c00'7c00'7c00'7c00;
    case at::kFloat8_e5m2:
      return 0x7c7c'7c7c'7c7c'7c7c;
    case at::kFloat8_e4m3fn:
      return 0x7f7f'7f7f'7f7f'7f7f;
    default:
      return 0;
  }
}

/// Adding one to a field that is all ones carries into the sign bit above it. That tests a word at
/// a time, and unlike an ATen operator wakes no thread pool behind the training thread's back.
bool all_finite(Bytes bytes, at::ScalarType dtype) {
  const uint64_t fields = non_finite_bits(dtype);
  if (fields == 0) return true;
  const uint64_t ones = fields & ~(fields << 1);
  uint64_t sums = 0;
  uint64_t word = 0;
  for (; bytes.size() >= sizeof word; bytes = bytes.subspan(sizeof word)) {
    std::memcpy(&word, bytes.data(), sizeof word);
    sums |= (word & fields) + ones;
  }
  word = 0;
  std::memcpy(&word, bytes.data(), bytes.size());
  sums |= (word & fields) + ones;
  return (sums & ~fields) == 0;
}

/// Looks only at the pieces, since the gaps of a flat buffer may hold anything.
void check_finite(const FileImage& image) {
  auto tensor = image.data.begin();
  uint64_t tensor_start = 0;
  for (const Placement& piece : image.placements) {
    for (uint64_t at = piece.offset, end = at + piece.nbytes; at < end;) {
      while (at >= tensor_start + tensor->nbytes()) tensor_start += (tensor++)->nbytes();
      Bytes bytes = bytes_of(*tensor).subspan(at - tensor_start);
      bytes = bytes.first(std::min<uint64_t>(bytes.size(), end - at));
      if (!all_finite(bytes, piece.dtype)) {
        fail("{} holds a NaN or an infinity, so the state was not saved", piece.name);
      }
      at += bytes.size();
    }
  }
}

FileRecord write_image(WritableFile& file, const FileImage& image, int64_t block_bytes) {
  SafetensorsMetadata metadata = image.metadata;
  metadata[kChecksumsKey] = block_checksums(image.data, block_bytes);
  const std::string header = safetensors_header(image.tensors, metadata);
  FileRecord record{header.size(), header.size(), checksum(header)};
  file.append(std::as_bytes(std::span(header)));
  for (const at::Tensor& tensor : image.data) {
    file.append(bytes_of(tensor));
    record.size += tensor.nbytes();
  }
  return record;
}

}  // namespace

PartRecord write_part(FileSystem& files, const Path& checkpoint, int64_t part,
                      const PartImage& image, const WriteOptions& options) {
  PartRecord record;
  std::vector<std::unique_ptr<WritableFile>> written;
  for (const Section section : kSections) {
    const FileImage& file = section == Section::model ? image.model : image.optimizer;
    if (file.tensors.empty()) continue;
    written.push_back(files.create(checkpoint / part_path(section, part)));
    record[section] = write_image(*written.back(), file, options.block_bytes);
  }
  // Here the check costs no time, as the disk is still catching up.
  if (options.require_finite) {
    check_finite(image.model);
    check_finite(image.optimizer);
  }
  for (const auto& file : written) file->sync();
  return record;
}

}  // namespace shardwright::checkpoint
