#include "shardwright/comm/device_mesh.h"

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <map>
#include <set>

#include "base/check.h"
#include "comm/backends.h"
#include "comm/watchdog.h"
#include "shardwright/base/log.h"

namespace shardwright {
namespace {

/// For each dimension of a mesh, whether a group spans it.
using Span = std::vector<bool>;

std::string describe(const std::vector<MeshDim>& dims) {
  std::vector<std::string> parts;
  for (const MeshDim& dim : dims) {
    const std::string size = dim.size == -1 ? "the rest as" : std::to_string(dim.size);
    parts.push_back(dim.name.empty() ? size : size + " " + dim.name);
  }
  return fmt::format("{}", fmt::join(parts, " x "));
}

std::vector<int> divisors(int number) {
  std::vector<int> found;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) found.push_back(divisor);
  }
  return found;
}

/// Shuts a device's back end down. Its own destructor would abort work that other ranks still need.
struct Drain {
  Drain(c10::intrusive_ptr<c10d::Backend> drained, std::shared_ptr<Watchdog> kept)
      : backend(std::move(drained)), watchdog(std::move(kept)) {}
  ~Drain() {
    if (std::uncaught_exceptions() > 0) return;  // an error exit must not wait for other ranks
    try {
      backend->shutdown();
    } catch (const std::exception& error) {
      log_warning("a device's back end did not shut down cleanly: " + message_of(error));
    }
  }

  c10::intrusive_ptr<c10d::Backend> backend;
  std::shared_ptr<Watchdog> watchdog;
};

}  // namespace

std::vector<MeshDim> fit_mesh(std::vector<MeshDim> dims, int ranks) {
  const std::string wanted = describe(dims);
  std::set<std::string> names;
  MeshDim* open = nullptr;
  int64_t fixed = 1;
  for (MeshDim& dim : dims) {
    if (!dim.name.empty() && !names.insert(dim.name).second) {
      fail<InputError>("the mesh {} names '{}' twice: give each dimension its own name", wanted,
                       dim.name);
    }
    if (dim.size == -1 && open == nullptr) {
      open = &dim;
    } else if (dim.size < 1) {
      fail<InputError>("the mesh {} is not valid: sizes are 1 or more, and at most one is -1",
                       wanted);
    } else {
      fixed = std::min<int64_t>(fixed * dim.size, ranks + 1LL);
    }
  }
  if (open != nullptr ? ranks % fixed != 0 : ranks != fixed) {
    fail<InputError>(
        "a mesh of {} does not fit {} ranks: its sizes must multiply to {}, so choose each from {}",
        wanted, ranks, ranks, fmt::join(divisors(ranks), ", "));
  }
  if (open != nullptr) open->size = static_cast<int>(ranks / fixed);
  return dims;
}

struct DeviceMesh::State {
  World world;
  std::vector<MeshDim> dims;
  std::vector<int> coordinates;
  std::string prefix;
  std::shared_ptr<Watchdog> watchdog;
  std::map<std::string, Group> groups;
  int extra_groups = 0;

  size_t index_of(const std::string& name) const {
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (name == (dims[dim].name.empty() ? std::to_string(dim) : dims[dim].name)) return dim;
    }
    fail<InputError>("the mesh {} has no dimension '{}'", describe(dims), name);
  }

  Span span_of(const Dims& names) const {
    Span span(dims.size());
    for (const std::string& name : names) span[index_of(name)] = true;
    return span;
  }

  Span whole() const { return Span(dims.size(), true); }

  World under(const std::string& name) const {
    World members = world;
    members.store = c10::make_intrusive<c10d::PrefixStore>(prefix + name, world.store);
    return members;
  }

  Group group(const Span& span, bool on_host) {
    int rank = 0;
    int size = 1;
    std::string name = on_host ? "host" : "device";
    for (size_t dim = 0; dim < dims.size(); ++dim) {
      if (dims[dim].size == 1) continue;
      name += span[dim] ? "/all" : fmt::format("/{}", coordinates[dim]);
      if (!span[dim]) continue;
      rank = rank * dims[dim].size + coordinates[dim];
      size *= dims[dim].size;
    }
    if (size == 1) return {};
    if (const auto made = groups.find(name); made != groups.end()) return made->second;

    World members = under(name);
    members.rank = rank;
    members.size = size;
    if (on_host || world.device.is_cpu())
      return groups[name] = Group(make_gloo_backend(members), watchdog);
    // Every copy of the group holds this pointer, so the drain lasts as long as the last of them.
    const auto drain = std::make_shared<Drain>(make_device_backend(members), watchdog);
    return groups[name] = Group(drain->backend, {drain, watchdog.get()});
  }
};

DeviceMesh::DeviceMesh(World world, std::vector<MeshDim> dims) : state_(std::make_shared<State>()) {
  state_->dims = fit_mesh(std::move(dims), world.size);
  state_->coordinates.resize(state_->dims.size());
  int rest = world.rank;
  for (size_t dim = state_->dims.size(); dim-- > 0;) {
    state_->coordinates[dim] = rest % state_->dims[dim].size;
    rest /= state_->dims[dim].size;
  }
  state_->world = std::move(world);
  if (size() == 1) return;
  const auto& store = state_->world.store;
  if (!store) fail<InputError>("a mesh of {} ranks needs a store: use World::join", size());
  state_->prefix = fmt::format("mesh{}/", store->add(fmt::format("meshes/{}", rank()), 1));
  state_->watchdog = std::make_shared<Watchdog>(state_->under("watchdog"));
}

const World& DeviceMesh::world() const {
  return state_->world;
}

const std::vector<MeshDim>& DeviceMesh::dims() const {
  return state_->dims;
}

bool DeviceMesh::has_dim(const std::string& name) const {
  return !name.empty() && std::any_of(dims().begin(), dims().end(),
                                      [&](const MeshDim& dim) { return dim.name == name; });
}

int DeviceMesh::size(const std::string& dim) const {
  return dims()[state_->index_of(dim)].size;
}

int DeviceMesh::coordinate(const std::string& dim) const {
  return state_->coordinates[state_->index_of(dim)];
}

Group DeviceMesh::group(const Dims& dims) const {
  return state_->group(state_->span_of(dims), false);
}

Group DeviceMesh::host_group(const Dims& dims) const {
  return state_->group(state_->span_of(dims), true);
}

Group DeviceMesh::group() const {
  return state_->group(state_->whole(), false);
}

Group DeviceMesh::host_group() const {
  return state_->group(state_->whole(), true);
}

Group DeviceMesh::shard_group() const {
  Span span = state_->whole();
  if (has_dim(kReplicaDim)) span[state_->index_of(kReplicaDim)] = false;
  return state_->group(span, false);
}

Group DeviceMesh::replica_group() const {
  return has_dim(kReplicaDim) ? group({kReplicaDim}) : Group();
}

Group DeviceMesh::new_host_group() const {
  if (size() == 1) return {};
  return {make_gloo_backend(state_->under(fmt::format("extra{}", ++state_->extra_groups)))};
}

}  // namespace shardwright
