// The main of a test program that runs as several real processes over loopback.

#include <ATen/Parallel.h>
#include <gtest/gtest.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <csignal>
#include <iostream>

#include "ranks.h"

namespace shardwright::testing {
namespace {

c10::DeviceType device_type = c10::kCPU;

std::string flag_value(int argc, char** argv, const std::string& flag, std::string fallback) {
  for (int i = 1; i + 1 < argc; ++i) {
    if (argv[i] == flag) return argv[i + 1];
  }
  return fallback;
}

void set_variable(const char* name, const std::string& value) {
  ::setenv(name, value.c_str(), 1);
}

pid_t start_rank(int rank, char** argv) {
  set_variable("RANK", std::to_string(rank));
  set_variable("LOCAL_RANK", "0");
  // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
  set_variable("NCCL_HOSTID", "test-host-" + std::to_string(rank));
  if (rank > 0) set_variable("GTEST_BRIEF", "1");
  const pid_t child = ::fork();
  if (child != 0) return child;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  ::execv("/proc/self/exe", argv);
  ::_exit(127);
}

int launch(int ranks, char** argv) {
  const c10d::TCPStore store("127.0.0.1", {.port = 0, .isServer = true, .waitWorkers = false});
  set_variable("WORLD_SIZE", std::to_string(ranks));
  set_variable("MASTER_ADDR", "127.0.0.1");
  set_variable("MASTER_PORT", std::to_string(store.getPort()));
  set_variable("TORCHELASTIC_USE_AGENT_STORE", "True");
  set_variable("GLOO_SOCKET_IFNAME", "lo");
  set_variable("NCCL_SOCKET_IFNAME", "lo");
  set_variable("NCCL_IB_DISABLE", "1");
  for (int rank = 0; rank < ranks; ++rank) start_rank(rank, argv);

  bool passed = true;
  for (int status = 0; ::wait(&status) > 0;) {
    if (WIFSIGNALED(status)) return 1;  // which kills the others, who would wait for it
    passed = passed && status == 0;
  }
  return passed ? 0 : 1;
}

}  // namespace

const World& world() {
  static const World joined = World::join(device_type, std::chrono::seconds(60));
  return joined;
}

const DeviceMesh& flat_mesh() {
  static const DeviceMesh mesh(world());
  return mesh;
}

}  // namespace shardwright::testing

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  using namespace shardwright::testing;
  if (std::getenv("RANK") == nullptr) {
    return launch(std::stoi(flag_value(argc, argv, "--ranks", "1")), argv);
  }
  device_type = c10::Device(flag_value(argc, argv, "--device", "cpu")).type();
  at::set_num_threads(1);
  ::testing::InitGoogleTest(&argc, argv);
  const int status = RUN_ALL_TESTS();
  flat_mesh().host_group().barrier();
  std::cout.flush();
  // Static destructors would stop NCCL after the CUDA runtime has gone.
  std::_Exit(status);
}
