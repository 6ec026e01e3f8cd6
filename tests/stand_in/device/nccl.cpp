// NCCL between the processes of one machine. A call returns when its data has arrived.

#include <nccl.h>
#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <random>
#include <utility>

#include "stand_in/device/device.h"
#include "stand_in/device/log.h"
#include "stand_in/device/mailbox.h"

using namespace stand_in;

struct ncclComm {
  ncclComm(const std::string& name, int size, int rank)
      : name(name), size(size), rank(rank), collectives(name, rank), pairs(name + "p", rank) {}

  std::string name;
  int size;
  int rank;
  Mailbox collectives;
  Mailbox pairs;
  int splits = 0;
};

namespace {

constexpr int kEveryone = -1;

/// Within a group all calls send before any receives, so their order cannot block them.
struct Call {
  cudaStream_t stream;
  Work send;
  Work receive;
};

thread_local int group_depth = 0;
thread_local std::vector<Call> grouped;

ncclResult_t enqueue(Call call) {
  ncclGroupStart();
  grouped.push_back(std::move(call));
  return ncclGroupEnd();
}

template <typename Body>
auto with_type(ncclDataType_t type, const Body& body) {
  switch (type) {
    case ncclInt8:
      return body(int8_t{});
    case ncclUint8:
      return body(uint8_t{});
    case ncclInt32:
      return body(int32_t{});
    case ncclInt64:
      return body(int64_t{});
    case ncclFloat16:
      return body(c10::Half{});
    case ncclBfloat16:
      return body(c10::BFloat16{});
    case ncclFloat32:
      return body(float{});
    case ncclFloat64:
      return body(double{});
    default:
      throw std::runtime_error("the GPU stand-in lacks this NCCL type");
  }
}

size_t bytes_of(size_t count, ncclDataType_t type) {
  if (type == ncclFloat8e4m3 || type == ncclFloat8e5m2) return count;
  return count * with_type(type, [](auto element) { return sizeof(element); });
}

std::string label_of(const char* name, size_t count, ncclDataType_t type, int detail = 0) {
  return (std::ostringstream() << name << "(count " << count << ", type " << type << ", " << detail
                               << ')')
      .str();
}

/// Rounds after each rank, as a ring does.
template <typename T>
void reduce(T* total, const T* parts, size_t count, int ranks, ncclRedOp_t op) {
  if (op > ncclAvg) throw std::runtime_error("the GPU stand-in lacks this NCCL reduction");
  for (size_t i = 0; i < count; ++i) {
    T a = parts[i];
    for (int rank = 1; rank < ranks; ++rank) {
      const T b = parts[rank * count + i];
      a = op == ncclMax    ? std::max(a, b)
          : op == ncclMin  ? std::min(a, b)
          : op == ncclProd ? T(a * b)
                           : T(a + b);
    }
    total[i] = op == ncclAvg ? T(a / ranks) : a;
  }
}

/// Every collective: `sender` gives each rank `count` elements, the same or (`scatters`) its own
/// part. A rank lays what it gets side by side, or reduces it.
struct Collective {
  const char* name;
  bool scatters = false;
  bool reduces = false;
  ncclRedOp_t op = ncclSum;
  int sender = kEveryone;

  ncclResult_t operator()(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) const {
    const size_t bytes = bytes_of(count, type);
    const std::string label = label_of(name, count, type, reduces ? op : sender);
    const int senders = sender == kEveryone ? comm->size : 1;
    const bool sends = sender == kEveryone || sender == comm->rank;
    const auto send = [=, *this] {
      for (int to = 0; sends && to < comm->size; ++to) {
        comm->collectives.send(to, label, static_cast<const char*>(input) + scatters * to * bytes,
                               bytes);
      }
    };
    const auto receive = [=, *this] {
      std::vector<char> parts(senders * bytes);
      for (int i = 0; i < senders; ++i) {
        comm->collectives.receive(sender == kEveryone ? i : sender, label, parts.data() + i * bytes,
                                  bytes);
      }
      if (!reduces) return void(std::copy(parts.begin(), parts.end(), static_cast<char*>(output)));
      with_type(type, [&]<typename T>(T) {
        reduce(static_cast<T*>(output), reinterpret_cast<T*>(parts.data()), count, senders, op);
      });
    };
    const Access read{input, sends * bytes * (scatters ? comm->size : 1), false};
    const Access write{output, bytes * (reduces ? 1 : senders), true};
    if (read.bytes > 0 && !is_device_memory(input)) return ncclInvalidArgument;
    if (write.bytes > 0 && !is_device_memory(output)) return ncclInvalidArgument;
    return enqueue({stream, {name, {read}, send, 0}, {name, {write}, receive, 0}});
  }
};

template <typename T>
ncclResult_t answer(T* place, T value) {
  *place = value;
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--group_depth > 0) return ncclSuccess;
  const std::vector<Call> calls = std::exchange(grouped, {});
  if (!calls.empty()) count_event("NCCL launch", 1);
  for (const Call& call : calls) {
    count_event("NCCL message");
    if (call.send.run) submit(call.stream, call.send);
  }
  try {
    for (const Call& call : calls) {
      if (call.receive.run) submit(call.stream, call.receive);
    }
  } catch (...) {  // aborting a communicator waits for its kernels to end
    for (const Call& call : calls) cudaStreamSynchronize(call.stream);
    throw;
  }
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Collective{"ncclAllGather"}(input, output, count, type, comm, stream);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return Collective{.name = "ncclAlltoAll", .scatters = true}(input, output, count, type, comm,
                                                              stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Collective{.name = "ncclAllReduce", .reduces = true, .op = op}(input, output, count, type,
                                                                        comm, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Collective{.name = "ncclReduceScatter", .scatters = true, .reduces = true, .op = op}(
      input, output, count, type, comm, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return Collective{.name = "ncclBroadcast", .sender = root}(input, output, count, type, comm,
                                                             stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  const auto send = [=] {
    comm->pairs.send(peer, label_of("ncclSend/Recv", count, type), data, bytes);
  };
  return enqueue({stream, {"ncclSend", {{data, bytes, false}}, send, 0}, {}});
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const size_t bytes = bytes_of(count, type);
  const auto receive = [=] {
    comm->pairs.receive(peer, label_of("ncclSend/Recv", count, type), data, bytes);
  };
  return enqueue({stream, {}, {"ncclRecv", {{data, bytes, true}}, receive, 0}});
}

// Communicators. None is ever deleted, because a graph may still name it.

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  std::snprintf(id->internal, sizeof(*id), "%d.%08x", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return answer(comm, new ncclComm(id.internal, size, rank));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  const std::array<int, 3> ours{color, key, parent->rank};
  for (int to = 0; to < parent->size; ++to)
    parent->collectives.send(to, "ncclCommSplit", &ours, sizeof(ours));
  int size = 0;
  int rank = 0;
  for (int from = 0; from < parent->size; ++from) {
    std::array<int, 3> theirs;
    parent->collectives.receive(from, "ncclCommSplit", &theirs, sizeof(theirs));
    size += theirs[0] == color;
    rank += theirs[0] == color && theirs < ours;
  }
  const std::string name =
      parent->name + '.' + std::to_string(parent->splits++) + '.' + std::to_string(color);
  return answer(comm, color == NCCL_SPLIT_NOCOLOR ? nullptr : new ncclComm(name, size, rank));
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->collectives.close();
  comm->pairs.close();
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t) {
  return ncclSuccess;
}
ncclResult_t ncclCommDestroy(ncclComm_t) {
  return ncclSuccess;
}
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return answer(size, comm->size);
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return answer(rank, comm->rank);
}
ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return answer(error, ncclSuccess);
}
ncclResult_t ncclCommRegister(ncclComm_t, void* data, size_t, void** handle) {
  return answer(handle, data);
}
ncclResult_t ncclCommDeregister(ncclComm_t, void*) {
  return ncclSuccess;
}
ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return cudaMalloc(data, bytes) ? ncclSystemError : ncclSuccess;
}
ncclResult_t ncclMemFree(void* data) {
  return cudaFree(data) ? ncclSystemError : ncclSuccess;
}
