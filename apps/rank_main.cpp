// shardwright-rank: one rank of a job that the shardwright command has prepared.

#include <iostream>

#include "shardwright/base/log.h"
#include "train/doctor.h"
#include "train/model_setup.h"
#include "train/process.h"
#include "train/trainer.h"

namespace shardwright {
namespace {

World join(const nlohmann::json& job, Front& front) {
  if (job.at("shares_gpus")) {
    // NCCL refuses two ranks on one GPU unless it takes them for different hosts.
    ::setenv("NCCL_HOSTID",
             ("shardwright-" + std::to_string(LaunchVariables::from_environment().rank)).c_str(),
             1);
  }
  const std::chrono::duration<double> timeout(job.at("timeout").get<double>());
  World world = World::join(c10::Device(job.at("device").get<std::string>()).type(),
                            std::chrono::duration_cast<std::chrono::milliseconds>(timeout));
  // All ranks log the same things.
  set_log_sink([&front, is_first = world.rank == 0](LogLevel level, std::string_view message) {
    if (is_first)
      front.send(level == LogLevel::warning ? "warning" : "info", {{"message", message}});
  });
  return world;
}

/// Exits at once, with no destructor and so no collective: the other ranks may be gone or stuck.
/// A stop counts as success for torchrun, which would otherwise kill or restart the others.
[[noreturn]] void end(Front& front, Outcome outcome, const std::string& message = "",
                      bool is_echo = false) {
  try {
    front.send("outcome", {{"status", outcome}, {"message", message}, {"is_echo", is_echo}});
  } catch (const IoError& error) {
    std::cerr << message << '\n' << error.what() << '\n';
  }
  std::_Exit(outcome == Outcome::stopped ? 0 : static_cast<int>(outcome));
}

/// Ends the process inside the catch, before unwinding could wait for another rank.
template <typename Work>
void guarded(Front& front, const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    end(front, Outcome::bad_input, message_of(error));
  } catch (const CommError& error) {
    end(front, Outcome::failed, message_of(error), /*is_echo=*/true);
  } catch (const c10::OutOfMemoryError& error) {
    end(front, Outcome::failed,
        "out of memory: lower --micro-batch or --seq-len, or add --recompute full or more ranks. " +
            message_of(error));
  } catch (const std::exception& error) {
    end(front, Outcome::failed, message_of(error));
  }
}

void run(Front& front) {
  std::optional<Trainer> trainer;
  guarded(front, [&] {
    const nlohmann::json job = front.read_job();
    if (job.at("task") == "check") {
      front.send("machine", describe_machine());
      if (job.contains("model")) front.send("model", check_model(model_job_from(job["model"])));
      end(front, Outcome::done);
    }
    const World world = join(job, front);
    Outcome outcome = Outcome::done;
    if (job.at("task") == "doctor") {
      front.send("doctor", examine(world));
    } else {
      outcome = trainer.emplace(Job::from_json(job), world, front).run();
    }
    // A rank that left early would close connections that the others still read from.
    DeviceMesh(world).host_group().barrier("end of the job");
    end(front, outcome);
  });
}

}  // namespace
}  // namespace shardwright

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 2) {
    std::cerr << "shardwright-rank is started by `shardwright train`, not by hand\n";
    return 2;
  }
  shardwright::die_with_launcher();
  shardwright::catch_stop_signals();
  shardwright::cache_host_allocations();
  shardwright::Front front(argv[1]);
  shardwright::run(front);
}
