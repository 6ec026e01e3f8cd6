#include "checkpoint/checked_file.h"

#include <algorithm>
#include <cstring>

#include "base/check.h"
#include "checkpoint/checksum.h"

namespace shardwright::checkpoint {
namespace {

/// Small enough that the bytes are still in the processor's cache when they are hashed.
constexpr uint64_t kReadBytes = 512 << 10;

std::vector<uint64_t> parse_checksums(const SafetensorsMetadata& metadata, uint64_t blocks) {
  const auto found = metadata.find(kChecksumsKey);
  if (found == metadata.end() || found->second.size() / kChecksumDigits != blocks) {
    fail("it lacks a checksum for each block");
  }
  const std::string_view digits = found->second;
  std::vector<uint64_t> checksums(blocks);
  for (uint64_t i = 0; i < blocks; ++i) {
    checksums[i] = from_hex(digits.substr(i * kChecksumDigits, kChecksumDigits));
  }
  return checksums;
}

}  // namespace

std::unique_ptr<ReadableFile> open_recorded(FileSystem& files, const Path& path,
                                            const FileRecord& record) {
  if (!files.exists(path)) fail<UnreadableError>("{} is missing", path.string());
  auto file = files.open(path);
  if (file->size() != record.size) {
    fail<UnreadableError>("{} is {}: it has {} bytes, not {}", path.string(),
                          file->size() < record.size ? "cut short" : "too long", file->size(),
                          record.size);
  }
  return file;
}

std::string read_recorded(const ReadableFile& file, const Path& path, const FileRecord& record) {
  std::string bytes(record.checked_bytes, '\0');
  file.read(0, std::as_writable_bytes(std::span(bytes)));
  if (checksum(bytes) != record.checksum) {
    fail<UnreadableError>("{} is damaged: bytes 0 to {} do not match their checksum", path.string(),
                          bytes.size());
  }
  return bytes;
}

CheckedFile::CheckedFile(FileSystem& files, Path path, const FileRecord& record,
                         int64_t block_bytes)
    : files_(&files), path_(std::move(path)), record_(record), block_bytes_(block_bytes) {}

SafetensorsHeader CheckedFile::read_header() {
  const std::string bytes = read_recorded(file(), path_, record_);
  try {
    SafetensorsHeader header = parse_safetensors_header(bytes, record_.size);
    checksums_ = parse_checksums(header.metadata, (data_bytes() + block_bytes_ - 1) / block_bytes_);
    return header;
  } catch (const Error& error) {
    fail<UnreadableError>("{} is damaged: {}", path_.string(), error.what());
  }
}

void CheckedFile::read(uint64_t offset, std::span<std::byte> into) {
  const uint64_t most_blocks = std::max<uint64_t>(kReadBytes / block_bytes_, 1);
  for (uint64_t at = offset - record_.checked_bytes; !into.empty();) {
    size_t done = std::min<uint64_t>(into.size() / block_bytes_, most_blocks) * block_bytes_;
    if (at % block_bytes_ == 0 && done > 0) {
      read_blocks(at / block_bytes_, into.first(done));
    } else {
      const auto rest = cached_block(at / block_bytes_).subspan(at % block_bytes_);
      done = std::min(rest.size(), into.size());
      std::memcpy(into.data(), rest.data(), done);
    }
    at += done;
    into = into.subspan(done);
  }
}

void CheckedFile::verify() {
  std::vector<std::byte> scratch(std::min(data_bytes(), kReadBytes));
  for (uint64_t at = record_.checked_bytes; at < record_.size; at += scratch.size()) {
    read(at, std::span(scratch).first(std::min<uint64_t>(scratch.size(), record_.size - at)));
  }
}

void CheckedFile::close() {
  file_.reset();
  cached_index_.reset();
  cache_ = std::vector<std::byte>();
}

const ReadableFile& CheckedFile::file() {
  if (!file_) file_ = open_recorded(*files_, path_, record_);
  return *file_;
}

void CheckedFile::read_blocks(uint64_t first, std::span<std::byte> into) {
  const auto start_of = [&](uint64_t index) {
    return record_.checked_bytes + index * block_bytes_;
  };
  file().read(start_of(first), into);
  for (uint64_t index = first; !into.empty(); ++index) {
    const auto block = into.first(std::min<uint64_t>(into.size(), block_bytes_));
    if (checksum(block) != checksums_.at(index)) {
      fail<UnreadableError>("{} is damaged: bytes {} to {} do not match their checksum",
                            path_.string(), start_of(index), start_of(index) + block.size());
    }
    into = into.subspan(block.size());
  }
}

std::span<const std::byte> CheckedFile::cached_block(uint64_t index) {
  if (cached_index_ != index) {
    cached_index_.reset();
    cache_.resize(std::min(block_bytes_, data_bytes() - index * block_bytes_));
    read_blocks(index, cache_);
    cached_index_ = index;
  }
  return cache_;
}

}  // namespace shardwright::checkpoint
