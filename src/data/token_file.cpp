#include "data/token_file.h"

#include <algorithm>

#include "base/check.h"

namespace shardwright {
namespace {

[[noreturn]] void refuse(const Path& path, std::string_view fault) {
  fail<InputError>("the token file {} {}. Delete it, and it will be made again.", path.string(),
                   fault);
}

}  // namespace

template <typename T>
std::span<const T> TokenFile::mapped(const std::string& name) {
  const StoredTensor& tensor = file_.at(name);
  if (tensor.dtype != c10::CppTypeToScalarType<T>() || tensor.offset % sizeof(T) != 0) {
    refuse(file_.path(), "has a damaged header");
  }
  return {reinterpret_cast<const T*>(file_.file().map().data() + tensor.offset),
          tensor.nbytes() / sizeof(T)};
}

TokenFile::TokenFile(const Path& path) : file_(path) {
  SafetensorsMetadata metadata = file_.metadata();
  if (metadata["format"] != "shardwright-tokens" || metadata["version"] != "1") {
    refuse(path, "is not in a format that this version reads");
  }
  offsets_ = mapped<int64_t>("offsets");
  tokens_ = mapped<int32_t>("tokens");
  labels_ = file_.tensors().contains("labels") ? mapped<int32_t>("labels") : tokens_;
  const bool rising =
      std::adjacent_find(offsets_.begin(), offsets_.end(), std::greater_equal()) == offsets_.end();
  if (rows() < 1 || !rising || offsets_.front() != 0 || offsets_.back() != std::ssize(tokens_) ||
      labels_.size() != tokens_.size()) {
    refuse(path, "has damaged offsets");
  }
}

Row TokenFile::row(int64_t index) const {
  const int64_t length = offsets_[index + 1] - offsets_[index];
  return {tokens_.subspan(offsets_[index], length), labels_.subspan(offsets_[index], length)};
}

void TokenFile::append_lengths(std::vector<int64_t>& lengths) const {
  for (int64_t index = 0; index < rows(); ++index) lengths.push_back(row(index).size());
}

}  // namespace shardwright
