#include "ops/amax.h"

#include "ops/kernels.h"

namespace shardwright::ops {
namespace {

struct Note : c10::BackendMeta {
  at::Tensor amax;
  const c10::TensorImpl* owner = nullptr;  ///< a shallow copy of the tensor inherits the note
  int64_t version = 0;
};

}  // namespace

at::Tensor with_amax(at::Tensor x, const at::Tensor& amax) {
  if (!amax.defined()) return x;
  auto note = c10::make_intrusive<Note>();
  note->amax = amax;
  note->owner = x.unsafeGetTensorImpl();
  note->version = x._version();
  x.unsafeGetTensorImpl()->set_backend_meta(std::move(note));
  return x;
}

at::Tensor noted_amax(const at::Tensor& x) {
  const auto* note = dynamic_cast<const Note*>(x.unsafeGetTensorImpl()->get_backend_meta());
  const bool holds =
      note != nullptr && note->owner == x.unsafeGetTensorImpl() && note->version == x._version();
  return holds ? note->amax : at::Tensor();
}

at::Tensor amax_of(const at::Tensor& x) {
  const at::Tensor noted = noted_amax(x);
  return noted.defined() ? noted : kernels_for(x).amax(x);
}

}  // namespace shardwright::ops
