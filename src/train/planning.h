#pragma once

#include "train/job.h"

/// Where jobs meet the plans of train/plan.
namespace shardwright {

/// The job's mesh, with the replicas that the plan chooses if the user has left them open. Every
/// rank calls it.
std::vector<MeshDim> mesh_for(const Job& job, const World& world);

/// Fills in the settings that the user left to `auto`, the same on every rank, and records them
/// under "chosen" in the job's `memory`. Throws InputError if the job cannot fit.
Job fit_to_memory(Job job, const DeviceMesh& mesh);

/// The answer to `shardwright plan`, for a mesh that need not exist.
nlohmann::json report_plan(const nlohmann::json& job);

}  // namespace shardwright
