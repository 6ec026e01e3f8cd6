// This walks through a micro-batch as the scheduler in src/shard does, with the engine's own pool
// on the meta device, where a buffer has a size and no memory.

#include "plan/memory.h"

#include <ATen/ATen.h>

#include <ranges>

#include "optim/streamed_update.h"
#include "shard/buffer_pool.h"
#include "shardwright/optim/muon.h"

namespace shardwright::plan {
namespace {

constexpr int64_t kOffloadRingBytes = StreamedUpdate::kSlots * StreamedUpdate::kSlotBytes;
/// cuBLAS has one for forward's thread and one for backward's. FP8 adds its own.
constexpr int64_t kWorkspaceBytes = 32 << 20;

/// Where a GEMM writes its weights' gradient: see claim_gradient().
enum class Sink { none, accumulator, staging };

class Walk {
 public:
  Walk(const Workload& work, const Choice& choice)
      : work_(work),
        choice_(choice),
        item_(work.compute_bytes()),
        offloads_all_(work.offload(choice) == Offload::all),
        costs_(work.costs(work.load(choice), choice)),
        units_(work.units.size()) {}

  /// Fills in the kinds that depend on the moment.
  Memory run() {
    for (const bool is_last : {false, true}) {  // the first leaves the pool as a step finds it
      reduces_ = !choice_.defer || is_last;
      const bool has_gradients =
          !work_.frees_gradients(choice_) || (work_.micro_batches(choice_) > 1 && !choice_.defer);
      now_.on_device.gradients = 0;
      for (size_t unit = 0; unit < units_.size(); ++unit) {
        units_[unit].has_accumulator = false;
        if (has_gradients) allocate_accumulator(unit);
      }
      forward();
      backward();
    }
    if (work_.muon_shard > 0) {
      now_.full_gradients =
          Muon::working_bytes(work_.muon_shard, work_.largest_muon_matrix, work_.on_cpu);
      note(now_);
    }
    peak_.buffers = pool_.total_bytes();
    return peak_;
  }

 private:
  struct Held {
    at::Tensor gathered;
    std::vector<at::Tensor> staging;
    int64_t gradients = 0;
    bool has_accumulator = false;
  };

  void allocate_accumulator(size_t unit) {
    if (offloads_all_ || std::exchange(units_[unit].has_accumulator, true)) return;
    now_.on_device.gradients += work_.units[unit].trained_shard * work_.state_bytes();
  }

  void forward() {
    for (auto stage = work_.forward.begin(); stage != work_.forward.end(); ++stage) {
      if (stage->kind == Stage::Kind::compute) {
        now_.activations += costs_[stage->index].kept;
      } else if (stage->kind == Stage::Kind::enter) {
        gather_ahead(stage, work_.forward.end(), 1);
      } else if (work_.gathers_twice(stage->index, choice_) ||
                 (choice_.reshard && !work_.units[stage->index].has_backward())) {
        pool_.give_back(units_[stage->index].gathered);
      }
    }
  }

  void backward() {
    for (auto stage = work_.forward.rbegin(); stage != work_.forward.rend(); ++stage) {
      if (stage->kind == Stage::Kind::compute) {
        backward_of(stage->index);
      } else if (stage->kind == Stage::Kind::leave) {
        // A layer that is run again holds both of its halves while the next is gathered.
        const bool reruns =
            choice_.recompute == Recompute::full && work_.units[stage->index].ends_its_layer;
        gather_ahead(stage, work_.forward.rend(), reruns ? 2 : 1);
      } else {
        // A step's last backward reshards in any case.
        if (choice_.reshard || work_.micro_batches(choice_) == 1)
          pool_.give_back(units_[stage->index].gathered);
        if (reduces_) reduce(stage->index);
      }
    }
    finish_reduction();
  }

  template <typename Iterator>
  void gather_ahead(Iterator stage, const Iterator& end, int ahead) {
    for (const Stage::Kind kind = stage->kind; stage != end && ahead >= 0; --ahead) {
      if (kind == Stage::Kind::enter || work_.units[stage->index].has_backward())
        gather(stage->index);
      stage = std::ranges::find(std::next(stage), end, kind, &Stage::kind);
    }
  }

  void gather(size_t index) {
    if (units_[index].gathered.defined()) return;
    const UnitSize& unit = work_.units[index];
    const bool casts = item_ != work_.state_bytes();
    int64_t elements = (unit.shard() + unit.packed_shard) * unit.ranks;
    if (unit.ranks == 1 && !offloads_all_) elements = casts ? unit.trained_shard : 0;
    units_[index].gathered =
        pool_.take(elements * item_ + 2 * work_.packing_bytes(unit) * unit.ranks);
  }

  Sink sink_of(const UnitSize& unit) const {
    if (unit.ranks == 1) return offloads_all_ ? Sink::none : Sink::accumulator;
    const bool widens = !work_.exchanges_gradients() && item_ < work_.state_bytes() &&
                        work_.wire_bytes(choice_) == work_.state_bytes();
    return widens || choice_.defer ? Sink::staging : Sink::none;
  }

  void backward_of(size_t block) {
    const Cost& cost = costs_[block];
    const ModelDescription& model = work_.description;
    const Block::Role role = model.blocks[block]->role();
    const Sink sink = sink_of(work_.units[work_.places[block].unit]);
    const bool shares_gradient = role == Block::Role::embedding && model.has_tied_head;
    if (!shares_gradient) add_gradients(work_.places[block].unit, cost);

    Memory moment = now_;
    moment.activations += cost.passing;
    if (shares_gradient && sink == Sink::none) moment.full_gradients += cost.gradients[0] * item_;
    if (role == Block::Role::head) add_head(cost, sink, moment);
    note(moment);
    now_.activations -= cost.kept;
  }

  void note(const Memory& moment) {
    if (moment.peak() > peak_.peak()) peak_ = moment;
  }

  void add_gradients(size_t unit, const Cost& cost) {
    Held& held = units_[unit];
    const Sink sink = sink_of(work_.units[unit]);
    if (sink == Sink::accumulator) allocate_accumulator(unit);
    if (choice_.defer && reduces_) return;  // the micro-batch before has made their buffers
    for (const int64_t elements : std::vector(cost.gradients.rbegin(), cost.gradients.rend())) {
      if (sink == Sink::staging) held.staging.push_back(pool_.take(elements * work_.state_bytes()));
      if (sink != Sink::none) continue;
      held.gradients += elements * item_;
      now_.full_gradients += elements * item_;
    }
  }

  /// With no sink, forward sums several chunks' gradients in fp32, and backward casts that sum.
  void add_head(const Cost& head, Sink sink, Memory& moment) const {
    moment.logits = head.logits;
    const bool sums_in_sink = sink != Sink::none && work_.state_bytes() == kFp32Bytes;
    if (sums_in_sink || !head.is_chunked || item_ == kFp32Bytes) return;
    const int64_t cast = head.gradients[0] * item_;
    moment.full_gradients += head.gradients[0] * kFp32Bytes - (moment.logits > cast ? cast : 0);
    if (moment.logits <= cast) moment.logits = 0;
  }

  void reduce(size_t index) {
    const UnitSize& unit = work_.units[index];
    if (unit.trained_shard == 0) return;
    finish_reduction();
    reducing_ = &units_[index];
    allocate_accumulator(index);
    const int64_t total = offloads_all_ ? unit.trained_shard * work_.state_bytes() : 0;
    reducing_->staging.push_back(pool_.take(staging_bytes(unit) + total));
    Memory moment = now_;
    moment.full_gradients += widened_bytes(unit);
    note(moment);
  }

  /// To add tensors of two dtypes, ATen's CPU kernels first copy the narrow ones into fp32.
  int64_t widened_bytes(const UnitSize& unit) const {
    if (!work_.on_cpu || unit.ranks == 1 || !work_.exchanges_gradients()) return 0;
    return unit.slots * kFp32Bytes *
           (work_.state_bytes() < kFp32Bytes ? 2
            : item_ < kFp32Bytes             ? 1
                                             : 0);
  }

  int64_t staging_bytes(const UnitSize& unit) const {
    if (unit.ranks == 1) return 0;
    const int64_t state = work_.state_bytes();
    const int64_t wire = work_.wire_bytes(choice_);
    if (work_.exchanges_gradients()) {
      const int64_t wide_sum = state < kFp32Bytes ? unit.slots * kFp32Bytes : 0;
      return (unit.ranks - 1) * (unit.slots + unit.packed_slots) * wire + wide_sum;
    }
    const bool lies_ready = wire == (sink_of(unit) == Sink::staging ? state : item_);
    const bool sums_in_place =
        wire == state && !offloads_all_ && (work_.micro_batches(choice_) == 1 || choice_.defer);
    const int64_t copied = lies_ready ? unit.padded_trained_shard : unit.trained_shard;
    return ((sums_in_place ? 0 : unit.slots) + (copied + unit.packed_slots) * unit.ranks) * wire;
  }

  void finish_reduction() {
    Held* held = std::exchange(reducing_, nullptr);
    if (held == nullptr) return;
    for (at::Tensor& buffer : std::exchange(held->staging, {})) pool_.give_back(buffer);
    now_.full_gradients -= std::exchange(held->gradients, 0);
  }

  const Workload& work_;
  const Choice& choice_;
  int64_t item_;
  bool offloads_all_;
  std::vector<Cost> costs_;
  bool reduces_ = true;  ///< in this micro-batch
  BufferPool pool_{at::kMeta};
  std::vector<Held> units_;
  Held* reducing_ = nullptr;
  Memory now_;
  Memory peak_;
};

State state_of(const Workload& work) {
  State state;
  for (const UnitSize& unit : work.units) {
    state.weights += work.stored_bytes(unit);
    state.gradients += unit.trained_shard * work.state_bytes();
  }
  state.moments = 2 * state.gradients - work.muon_shard * work.state_bytes();
  return state;
}

}  // namespace

Memory memory_of(const Workload& work, const Choice& choice) {
  Memory memory = Walk(work, choice).run();
  const State state = state_of(work);
  const Offload offload = work.offload(choice);
  if (offload == Offload::all) {
    memory.offloaded = state;
    if (work.keeps_cast(choice)) memory.offloaded.weights += state.gradients / 2;
  } else {
    memory.on_device.weights = state.weights;
    memory.on_device.moments = state.moments;
    if (offload == Offload::optimizer)
      std::swap(memory.on_device.moments, memory.offloaded.moments);
  }
  (work.on_cpu ? memory.on_device : memory.offloaded).weights += work.carried_bytes;
  if (choice.offloads_activations)
    memory.offloaded_activations =
        std::ssize(work.description.layers) * work.load(choice).hidden_bytes();
  if (offload != Offload::none) memory.buffers += kOffloadRingBytes;
  if (choice.keeps_fp8_casts) memory.buffers += 2 * work.fp8_weights;
  if (!work.on_cpu) memory.buffers += (work.options.fp8 ? 3 : 2) * kWorkspaceBytes;

  // A checkpoint has the trained weights, as large as their gradients. Replicas share the writing.
  memory.background_save = (state.gradients + state.moments) / work.replicas;
  const int64_t on_device =
      offload == Offload::all ? 0 : state.gradients + memory.on_device.moments;
  memory.blocking_save = work.on_cpu ? 0 : on_device / work.replicas;
  return memory;
}

}  // namespace shardwright::plan
