#include "checkpoint/pieces.h"

#include <algorithm>
#include <array>
#include <unordered_set>

#include "base/check.h"

namespace shardwright::checkpoint {
namespace {

void check_tensor(const Piece& piece, std::string_view what, const at::Tensor& tensor,
                  int64_t elements) {
  if (!tensor.defined()) fail<InputError>("{} has no {}", piece.name, what);
  if (tensor.is_meta() || tensor.layout() != at::kStrided) {
    fail<InputError>("the {} of {} is sparse or on the meta device. Give it dense storage first.",
                     what, piece.name);
  }
  if (tensor.numel() != elements) {
    fail<InputError>("the {} of {} has {} elements, where rows {} to {} of {} need {}", what,
                     piece.name, tensor.numel(), piece.rows.begin, piece.rows.end, piece.shape,
                     elements);
  }
}

}  // namespace

std::span<const Role> roles(bool has_moments) {
  static constexpr std::array kRoles{Role::weight, Role::exp_avg, Role::exp_avg_sq};
  return std::span(kRoles).first(has_moments ? kRoles.size() : 1);
}

std::string stored_name(const std::string& name, Role role) {
  return role == Role::weight ? name : fmt::format("{}/{}", name_of(role), name);
}

TensorInfo info_of(const Piece& piece) {
  TensorInfo info{.name = piece.name, .shape = piece.shape};
  for (const Role role : roles(piece.has_moments())) {
    info.dtypes.push_back(piece.tensor(role).scalar_type());
  }
  return info;
}

void check_piece(const Piece& piece) {
  if (piece.name.empty()) fail<InputError>("a parameter of shape {} has no name", piece.shape);
  const bool negative =
      std::any_of(piece.shape.begin(), piece.shape.end(), [](int64_t size) { return size < 0; });
  if (negative || piece.rows.begin < 0 || piece.rows.size() < 0 ||
      piece.rows.end > row_count(piece.shape)) {
    fail<InputError>("{}, of shape {}, has no rows {} to {}", piece.name, piece.shape,
                     piece.rows.begin, piece.rows.end);
  }
  const bool any_state = piece.has_moments() || piece.exp_avg_sq.defined() || piece.step.defined();
  for (const Role role : roles(any_state)) {
    check_tensor(piece, name_of(role), piece.tensor(role),
                 piece.rows.size() * row_width(piece.shape));
  }
  if (any_state) check_tensor(piece, "step", piece.step, 1);
}

void check_pieces(const std::vector<Piece>& pieces) {
  std::unordered_set<std::string_view> names;
  for (const Piece& piece : pieces) {
    check_piece(piece);
    if (!names.insert(piece.name).second) fail<InputError>("{} is listed twice", piece.name);
  }
}

void check_asset_name(const std::string& name) {
  constexpr std::string_view kSeparators("/\\\0", 3);
  if (name.empty() || name == "." || name == ".." || name.find_first_of(kSeparators) != name.npos) {
    fail<InputError>("the asset \"{}\" does not have a plain file name", name);
  }
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr size_t kShown = 5;
  const auto shown = std::span(names).first(std::min(kShown, names.size()));
  const std::string text = fmt::format("{}", fmt::join(shown, ", "));
  return names.size() > kShown ? fmt::format("{} and {} more", text, names.size() - kShown) : text;
}

}  // namespace shardwright::checkpoint
