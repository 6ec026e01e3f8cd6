#include "train/front.h"

#include <unistd.h>

#include "train/process.h"

namespace shardwright {

NLOHMANN_JSON_SERIALIZE_ENUM(Outcome, {{Outcome::done, "done"},
                                       {Outcome::stopped, "stopped"},
                                       {Outcome::bad_input, "bad_input"},
                                       {Outcome::not_finite, "not_finite"},
                                       {Outcome::failed, "failed"},
                                       {Outcome::echo, "echo"}})

Front::Front(const Path& folder)
    : folder_(folder), events_(local_file_system().open_to_append(folder / "events.jsonl")) {}

nlohmann::json Front::read_job() const {
  return nlohmann::json::parse(local_file_system().read_text(folder_ / "job.json"));
}

void Front::send(const std::string& kind, nlohmann::json event) {
  event["event"] = kind;
  // One write for each line, so that the lines of different ranks never mix. The first
  // newline ends any line that another rank's failed write has left unfinished.
  const std::string line =
      "\n" + event.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  const std::lock_guard lock(mutex_);
  events_->append(std::as_bytes(std::span(line)));
}

void Front::send_outcome(Outcome outcome, const std::string& message) {
  send("outcome", {{"kind", outcome},
                   {"message", message},
                   {"pid", ::getpid()},
                   {"was_signalled", stop_was_signalled()}});
}

bool Front::stop_is_requested() const {
  return stop_was_signalled() || local_file_system().exists(folder_ / "stop");
}

}  // namespace shardwright
