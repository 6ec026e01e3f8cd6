#pragma once

#include <cuda_runtime_api.h>

#include <string>

namespace stand_in {

/// What scripts/stand-in has put into the environment.
struct Settings {
  Settings();

  cudaDeviceProp card;
  std::string folder;  ///< shared by all processes of one command
  bool has_values;
  bool counts;
  bool keeps_going;
  bool cudnn_refuses;
};

const Settings& settings();

}  // namespace stand_in
