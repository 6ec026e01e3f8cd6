#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "shardwright/base/safetensors.h"
#include "shardwright/checkpoint/state.h"

namespace shardwright::checkpoint {

/// A piece, and those of its rows that this rank writes.
struct Share {
  const Piece* piece = nullptr;
  RowRange rows;
};

/// Where the values of one stored piece lie in a file's data.
struct Placement {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  uint64_t offset = 0;
  uint64_t nbytes = 0;
};

/// A safetensors file that is yet to be written. No tensors means no file.
struct FileImage {
  std::vector<StoredTensor> tensors;
  SafetensorsMetadata metadata;
  /// Flat byte tensors that, end to end, are the file's data. At first they alias the pieces.
  std::vector<at::Tensor> data;
  std::vector<Placement> placements;
};

struct PartImage {
  FileImage model;
  FileImage optimizer;
};

PartImage image_of(const std::vector<Share>& shares, OptimizerLayout layout);

/// The memory of a contiguous tensor on any device, as a flat tensor of bytes.
at::Tensor as_bytes(const at::Tensor& tensor);

}  // namespace shardwright::checkpoint
