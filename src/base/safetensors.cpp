#include "shardwright/base/safetensors.h"

#include <ATen/ATen.h>
#include <nlohmann/json.hpp>

#include <array>
#include <bit>

#include "base/check.h"

namespace shardwright {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int kMaxHeaderDepth = 8;
constexpr int64_t kStagingBytes = 16 << 20;

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 16> kDtypeNames{{
    {"F64", at::kDouble},
    {"F32", at::kFloat},
    {"F16", at::kHalf},
    {"BF16", at::kBFloat16},
    {"I64", at::kLong},
    {"I32", at::kInt},
    {"I16", at::kShort},
    {"I8", at::kChar},
    {"U64", at::kUInt64},
    {"U32", at::kUInt32},
    {"U16", at::kUInt16},
    {"U8", at::kByte},
    {"BOOL", at::kBool},
    {"C64", at::kComplexFloat},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"F8_E5M2", at::kFloat8_e5m2},
}};

int64_t whole_number(const nlohmann::json& value) {
  if (!value.is_number_unsigned() || value.get<int64_t>() < 0) {
    fail("{} is not a size", value.dump());
  }
  return value.get<int64_t>();
}

StoredTensor parse_entry(const std::string& name, const nlohmann::json& entry, uint64_t data_start,
                         uint64_t file_size) {
  const auto dtype = safetensors_dtype(entry.at("dtype").get<std::string>());
  if (!dtype) fail("{} has the unknown dtype {}", name, entry.at("dtype").dump());
  if (!entry.at("shape").is_array()) fail("the shape of {} is not a list", name);

  StoredTensor tensor{.name = name, .dtype = *dtype};
  auto bound = static_cast<int64_t>(c10::elementSize(*dtype));
  for (const auto& extent : entry.at("shape")) {
    tensor.shape.push_back(whole_number(extent));
    if (__builtin_mul_overflow(bound, std::max<int64_t>(tensor.shape.back(), 1), &bound)) {
      fail("the shape of {} is too large", name);
    }
  }
  const uint64_t begin = whole_number(entry.at("data_offsets").at(0));
  const uint64_t end = whole_number(entry.at("data_offsets").at(1));
  if (end < begin || end - begin != tensor.nbytes()) {
    fail("the byte range of {} does not fit its shape", name);
  }
  if (end > file_size - data_start) {
    fail("it is cut short: {} ends at byte {} of {}", name, data_start + end, file_size);
  }
  tensor.offset = data_start + begin;
  return tensor;
}

nlohmann::json read_header(const ReadableFile& file, uint64_t& data_start) {
  uint64_t length = 0;
  if (file.size() < kLengthBytes) fail("it is cut short, at {} bytes", file.size());
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kMaxHeaderBytes) fail("it does not start with a header");
  data_start = kLengthBytes + length;
  if (data_start > file.size()) fail("it is cut short inside its header");

  std::string text(length, '\0');
  file.read(kLengthBytes, std::as_writable_bytes(std::span(text)));
  auto header = nlohmann::json::parse(text, [](int depth, auto /*event*/, auto& /*value*/) {
    if (depth > kMaxHeaderDepth) fail("its header is nested too deeply");
    return true;
  });
  if (!header.is_object()) fail("its header is not a JSON object");
  return header;
}

}  // namespace

std::string safetensors_name(at::ScalarType dtype) {
  for (const auto& [name, known] : kDtypeNames) {
    if (known == dtype) return std::string(name);
  }
  fail<InputError>("safetensors cannot store the dtype {}", c10::toString(dtype));
}

std::optional<at::ScalarType> safetensors_dtype(std::string_view name) {
  for (const auto& [known, dtype] : kDtypeNames) {
    if (known == name) return dtype;
  }
  return std::nullopt;
}

uint64_t StoredTensor::nbytes() const {
  return row_count(shape) * row_width(shape) * c10::elementSize(dtype);
}

std::string safetensors_header(const std::vector<StoredTensor>& tensors,
                               const SafetensorsMetadata& metadata) {
  auto header = nlohmann::json::object();
  if (!metadata.empty()) header["__metadata__"] = metadata;
  uint64_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    if (header.contains(tensor.name)) fail("a file cannot hold {} twice", tensor.name);
    header[tensor.name] = {{"dtype", safetensors_name(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.nbytes()}}};
    offset += tensor.nbytes();
  }
  std::string text = header.dump();
  text.resize(ceil_div(std::ssize(text), kLengthBytes) * kLengthBytes, ' ');  // aligns the data
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  return std::string(length.begin(), length.end()) + text;
}

std::span<const std::byte> bytes_of(const at::Tensor& tensor) {
  return mutable_bytes_of(tensor);
}

std::span<std::byte> mutable_bytes_of(const at::Tensor& tensor) {
  if (!tensor.is_cpu() || !tensor.is_contiguous()) fail("expected a contiguous CPU tensor");
  return {static_cast<std::byte*>(tensor.data_ptr()), tensor.nbytes()};
}

SafetensorsFile::SafetensorsFile(Path path, FileSystem& files)
    : path_(std::move(path)), file_(files.open(path_)) {
  try {
    parse_header();
  } catch (const IoError&) {
    throw;
  } catch (const std::exception& error) {
    fail<InputError>("{} is not a whole safetensors file: {}. Copy or download it again.",
                     path_.string(), error.what());
  }
}

void SafetensorsFile::parse_header() {
  uint64_t data_start = 0;
  const nlohmann::json header = read_header(*file_, data_start);
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") {
      tensors_.emplace(item.key(),
                       parse_entry(item.key(), item.value(), data_start, file_->size()));
    } else if (!item.value().is_null()) {
      item.value().get_to(metadata_);
    }
  }
}

const StoredTensor& SafetensorsFile::at(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) fail<InputError>("{} holds no tensor {}", path_.string(), name);
  return found->second;
}

void SafetensorsFile::read_rows(const std::string& name, RowRange rows,
                                const at::Tensor& into) const {
  const StoredTensor& stored = at(name);
  const int64_t width = row_width(stored.shape);
  if (rows.begin < 0 || rows.end > row_count(stored.shape) || into.numel() != rows.size() * width) {
    fail("cannot read rows {} to {} of {}, of shape {}, into {} elements", rows.begin, rows.end,
         name, stored.shape, into.numel());
  }
  const auto item_bytes = static_cast<int64_t>(c10::elementSize(stored.dtype));
  const uint64_t start = stored.offset + rows.begin * width * item_bytes;
  const at::Tensor flat = into.detach().view(-1);
  if (flat.is_cpu() && flat.scalar_type() == stored.dtype) {
    return file_->read(start, mutable_bytes_of(flat));
  }
  const at::Tensor staging =
      at::empty({std::min(flat.numel(), kStagingBytes / item_bytes)}, stored.dtype);
  for (int64_t done = 0; done < flat.numel(); done += staging.numel()) {
    const at::Tensor part = staging.slice(0, 0, flat.numel() - done);
    file_->read(start + done * item_bytes, mutable_bytes_of(part));
    flat.narrow(0, done, part.numel()).copy_(part);
  }
}

at::Tensor SafetensorsFile::read(const std::string& name) const {
  const StoredTensor& stored = at(name);
  at::Tensor tensor = at::empty(stored.shape, stored.dtype);
  file_->read(stored.offset, mutable_bytes_of(tensor));
  return tensor;
}

}  // namespace shardwright
