#pragma once

#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

#include "stand_in/device/settings.h"

namespace stand_in {

/// Ordered messages between the ranks of one machine, each a file. Sending never waits.
class Mailbox {
 public:
  Mailbox(const std::string& group, int rank)
      : prefix_(settings().folder + "/message-" + group), rank_(rank) {}

  void send(int to, const std::string& label, const void* data, size_t bytes) {
    const std::string path = path_of(rank_, to, sent_[to]++);
    std::ofstream file(path + ".part", std::ios::binary);
    file.exceptions(std::ios::failbit | std::ios::badbit);
    (file << label << '\n').write(static_cast<const char*>(data), bytes);
    file.close();
    std::filesystem::rename(path + ".part", path);
  }

  /// If the sender's label differs, real NCCL would hang or scramble the data. This hangs long
  /// enough for a watchdog to speak, and then throws.
  void receive(int from, const std::string& label, void* data, size_t bytes) {
    const std::string path = path_of(from, rank_, received_[from]++);
    for (int polls = 0; access(path.c_str(), F_OK) != 0; ++polls) {
      if (closed_ || polls > kMostPolls) fail(from, label, "nothing");
      usleep(polls < 100 ? 20 : 500);
    }
    std::ifstream file(path, std::ios::binary);
    std::filesystem::remove(path);
    std::string theirs;
    std::getline(file, theirs);
    for (int polls = 0; theirs != label; ++polls) {
      if (closed_ || polls > kPollsAtAMismatch) fail(from, label, theirs);
      usleep(500);
    }
    file.read(static_cast<char*>(data), bytes);
  }

  void close() { closed_ = true; }

 private:
  static constexpr int kMostPolls = 1'200'000;  // ten minutes or more

  static constexpr int kPollsAtAMismatch = 10'000;

  std::string path_of(int from, int to, int number) const {
    return (std::ostringstream() << prefix_ << '-' << from << '-' << to << '-' << number).str();
  }

  [[noreturn]] void fail(int from, const std::string& ours, const std::string& theirs) const {
    throw std::runtime_error("GPU stand-in: rank " + std::to_string(rank_) + " called " + ours +
                             ", but rank " + std::to_string(from) + " called " + theirs);
  }

  std::string prefix_;
  int rank_;
  std::map<int, int> sent_;
  std::map<int, int> received_;
  std::atomic<bool> closed_ = false;
};

}  // namespace stand_in
