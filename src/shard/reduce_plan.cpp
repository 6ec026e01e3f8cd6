#include "shard/reduce_plan.h"

#include <ATen/ATen.h>
#include <ATen/ScalarOps.h>

namespace shardwright {
namespace {

/// The arithmetic is in the dtype of `total`, whatever the dtype of `term`.
void add_term(const at::Tensor& total, const at::Tensor& term, double scale, bool overwrite) {
  if (!overwrite) {
    total.add_(term, scale);
    return;
  }
  if (term.dtype() == total.dtype()) {
    at::Tensor out = total;
    at::mul_out(out, term, at::native::wrapped_scalar_tensor(scale));
    return;
  }
  total.copy_(term);
  if (scale != 1) total.mul_(scale);
}

class AlonePlan final : public ReducePlan {
 public:
  AlonePlan(const GradientLayout& layout, std::vector<at::Tensor> gradients,
            std::vector<bool> written)
      : layout_(layout), gradients_(std::move(gradients)), written_(std::move(written)) {}

  void carve(Carver& /*carver*/) override {}
  Pending post(const Label& /*label*/) override { return {}; }

  void add_to(const at::Tensor& total, double scale, bool overwrite) override {
    for (size_t i = 0; i < gradients_.size(); ++i) {
      const at::Tensor part =
          elements(total, layout_.slots[i].offset, layout_.slots[i].padded_size);
      const bool is_junk = overwrite && !written_[i];
      if (gradients_[i].defined()) {
        add_term(part, gradients_[i], scale, is_junk);
      } else if (is_junk) {
        part.zero_();
      }
    }
  }

 private:
  const GradientLayout& layout_;
  std::vector<at::Tensor> gradients_;
  std::vector<bool> written_;
};

class ExchangePlan final : public ReducePlan {
 public:
  ExchangePlan(const Group& group, const GradientLayout& layout, std::vector<at::Tensor> gradients,
               at::ScalarType total_dtype)
      : group_(group),
        layout_(layout),
        gradients_(std::move(gradients)),
        widens_(c10::isReducedFloatingType(total_dtype)) {}

  void carve(Carver& carver) override {
    const at::ScalarType dtype = gradients_.front().scalar_type();
    incoming_ = carver.take(group_.size() - 1, layout_.size, dtype);
    outgoing_ = carver.take(group_.size() - 1, layout_.packed_size, dtype);
    if (widens_) wide_ = carver.take(1, layout_.size, at::kFloat);
  }

  Pending post(const Label& label) override {
    for (int step = 1; step < group_.size(); ++step) {
      add_messages_for((group_.rank() + step) % group_.size());
    }
    return group_.exchange(sends_, receives_, label);
  }

  void add_to(const at::Tensor& total, double scale, bool overwrite) override {
    if (!widens_) return add_ranks(total, scale, overwrite);
    add_ranks(wide_[0], scale, /*overwrite=*/true);
    add_term(total, wide_[0], 1, overwrite);
  }

 private:
  // In rank order, so that the sum does not depend on who owns the rows.
  void add_ranks(const at::Tensor& total, double scale, bool overwrite) const {
    for (int rank = 0; rank < group_.size(); ++rank) {
      const bool first = overwrite && rank == 0;
      if (rank != group_.rank()) {
        add_term(total, row_of(incoming_, rank), scale, first);
        continue;
      }
      for (size_t i = 0; i < gradients_.size(); ++i) {
        const at::Tensor own = layout_.slots[i].part_of(gradients_[i], rank);
        add_term(elements(total, layout_.slots[i].offset, own.numel()), own, scale, first);
      }
    }
  }

  at::Tensor row_of(const at::Tensor& rows, int peer) const {
    return elements(rows, (peer < group_.rank() ? peer : peer - 1) * rows.size(1), rows.size(1));
  }

  void add_messages_for(int peer) {
    const at::Tensor incoming = row_of(incoming_, peer);
    const at::Tensor outgoing = row_of(outgoing_, peer);
    for (size_t i = 0; i < gradients_.size(); ++i) {
      const GradientSlot& slot = layout_.slots[i];
      const at::Tensor theirs = slot.part_of(gradients_[i], peer);
      if (slot.packed) {
        elements(outgoing, slot.offset, theirs.numel()).copy_(theirs);
        continue;
      }
      const int64_t mine = slot.part_of(gradients_[i], group_.rank()).numel();
      sends_.push_back({peer, theirs});
      receives_.push_back({peer, elements(incoming, slot.offset, mine)});
    }
    sends_.push_back({peer, outgoing});
    receives_.push_back({peer, elements(incoming, 0, layout_.packed_size)});
  }

  const Group& group_;
  const GradientLayout& layout_;
  std::vector<at::Tensor> gradients_;
  bool widens_;  ///< a 16-bit total is rounded once, not once for each rank
  at::Tensor wide_;
  at::Tensor incoming_;  ///< a flat gradient from each peer
  at::Tensor outgoing_;  ///< the packed slots for each peer
  std::vector<Message> sends_;
  std::vector<Message> receives_;
};

class SumPlan final : public ReducePlan {
 public:
  SumPlan(const Group& group, const GradientLayout& layout, std::vector<at::Tensor> gradients,
          at::ScalarType dtype, at::Tensor total)
      : group_(group),
        layout_(layout),
        gradients_(std::move(gradients)),
        dtype_(dtype),
        sums_in_place_(total.defined()),
        sums_(std::move(total)) {}

  // The back end needs equal parts in one dtype. A gradient that has them is sent from where it is.
  void carve(Carver& carver) override {
    if (!sums_in_place_) sums_ = carver.take(1, layout_.size, dtype_);
    if (layout_.packed_size > 0) {
      packed_ = carver.take(group_.size(), layout_.packed_size, dtype_);
      junk_ = carver.take(group_.size(), kSlotAlignment, dtype_);
    }
    inputs_ = gradients_;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const int64_t padded = layout_.slots[i].padded_size * group_.size();
      if (inputs_[i].scalar_type() != dtype_ || inputs_[i].numel() != padded) {
        inputs_[i] = carver.take(1, padded, dtype_);
      }
    }
  }

  Pending post(const Label& label) override {
    std::vector<at::Tensor> outputs;
    std::vector<at::Tensor> inputs;
    std::vector<at::Tensor> staged;
    std::vector<at::Tensor> sources;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const GradientSlot& slot = layout_.slots[i];
      const int64_t padded = inputs_[i].numel();
      if (!slot.packed) {
        inputs.push_back(elements(inputs_[i], 0, padded));
        outputs.push_back(elements(sums_, slot.offset, slot.padded_size));
      }
      if (inputs_[i].is_same(gradients_[i])) continue;
      staged.push_back(elements(inputs_[i], 0, slot.full_size));
      sources.push_back(gradients_[i]);
      if (padded > slot.full_size) elements(inputs_[i], slot.full_size, padded).zero_();
    }
    if (!staged.empty()) at::_foreach_copy_(staged, sources);
    if (layout_.packed_size > 0) {
      inputs.push_back(pack());
      outputs.push_back(elements(sums_, 0, layout_.packed_size));
    }
    return group_.reduce_scatter(outputs, inputs, label);
  }

  void add_to(const at::Tensor& total, double scale, bool overwrite) override {
    if (!sums_in_place_) add_term(total, elements(sums_, 0, layout_.size), scale, overwrite);
  }

 private:
  /// One row for each rank, laid out as the flat gradient's start. One kernel writes them all.
  at::Tensor pack() {
    std::vector<at::Tensor> columns;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      if (!layout_.slots[i].packed) continue;
      const int64_t width = layout_.slots[i].padded_size;
      columns.push_back(window(inputs_[i], 0, {group_.size(), width}, dtype_));
      if (const int64_t gap = -width & (kSlotAlignment - 1); gap > 0) {
        columns.push_back(window(junk_, 0, {group_.size(), gap}, dtype_));
      }
    }
    return at::cat_out(packed_, columns, 1).view(-1);
  }

  const Group& group_;
  const GradientLayout& layout_;
  std::vector<at::Tensor> gradients_;
  at::ScalarType dtype_;
  bool sums_in_place_;
  at::Tensor sums_;
  std::vector<at::Tensor> inputs_;
  at::Tensor packed_;
  at::Tensor junk_;  ///< fills the gaps between slots
};

}  // namespace

std::unique_ptr<ReducePlan> plan_alone(const GradientLayout& layout,
                                       std::vector<at::Tensor> gradients,
                                       std::vector<bool> written) {
  return std::make_unique<AlonePlan>(layout, std::move(gradients), std::move(written));
}

std::unique_ptr<ReducePlan> plan_exchange(const Group& group, const GradientLayout& layout,
                                          std::vector<at::Tensor> gradients,
                                          at::ScalarType total_dtype) {
  return std::make_unique<ExchangePlan>(group, layout, std::move(gradients), total_dtype);
}

std::unique_ptr<ReducePlan> plan_sum(const Group& group, const GradientLayout& layout,
                                     std::vector<at::Tensor> gradients, at::ScalarType dtype,
                                     at::Tensor total) {
  return std::make_unique<SumPlan>(group, layout, std::move(gradients), dtype, std::move(total));
}

}  // namespace shardwright
