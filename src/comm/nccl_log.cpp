#include "comm/nccl_log.h"

#include <fcntl.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <iostream>
#include <sstream>

#include "base/check.h"
#include "shardwright/base/log.h"

namespace shardwright {
namespace {

/// By the numbers that older versions log in place of names.
constexpr std::array<std::string_view, 7> kAlgorithms{
    "TREE", "RING", "COLLNET_DIRECT", "COLLNET_CHAIN", "NVLS", "NVLS_TREE", "PAT"};

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

/// Empty if there is no `lead`.
std::string_view word_after(std::string_view text, std::string_view lead) {
  const size_t found = text.find(lead);
  if (found == std::string_view::npos) return {};
  text.remove_prefix(found + lead.size());
  return text.substr(0, text.find_first_of(" \n"));
}

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  while (!text.empty()) {
    lines.push_back(text.substr(0, text.find('\n')));
    text.remove_prefix(std::min(text.size(), lines.back().size() + 1));
  }
  return lines;
}

std::string_view chosen_algorithm(std::string_view log, std::string_view collective) {
  for (const std::string_view line : lines_of(log)) {
    const std::string_view algorithm = word_after(line, " Bytes -> Algo ");
    const std::string_view subject = word_after(line, "NCCL INFO ");
    // The oldest versions give the size first, and no name.
    if (algorithm.empty() || (subject.ends_with(':') && !subject.starts_with(collective))) continue;
    const auto number = static_cast<size_t>(algorithm.front() - '0');
    return algorithm.size() == 1 && number < kAlgorithms.size() ? kAlgorithms[number] : algorithm;
  }
  return {};
}

// The count of "collnet channels" is logged with or without SHARP, so it is no evidence.
std::string why_not(std::string_view log, std::string_view machines) {
  if (machines == "1") {
    return contains(log, "NVLS multicast support is not available")
               ? "the group lies on one machine, which has no NVLink SHARP"
               : "the group lies on one machine, where only NVLink SHARP could serve";
  }
  if (contains(log, "less than CollNet node threshold")) {
    return "the group spans fewer machines than NCCL_COLLNET_NODE_THRESHOLD";
  }
  if (contains(log, "Cannot initialize CollNet")) {
    return "the plugin could not set up the switch: check that the fabric's SHARP manager runs "
           "and has groups to spare";
  }
  if (word_after(log, "Using network ") == "Socket") return "NCCL uses sockets, not InfiniBand";
  if (contains(log, "Loaded collnet plugin") || contains(log, "Loaded coll plugin")) {
    return "the SHARP plugin is loaded, but NCCL found it unfit or slower for this group";
  }
  return "its log shows no SHARP plugin, such as HPC-X's libnccl-net.so, being loaded";
}

bool user_level_is(const char* level) {
  return ::strcasecmp(variable("NCCL_DEBUG").value_or("").c_str(), level) == 0;
}

void replay_for_user(std::string_view log) {
  const bool wants_all = user_level_is("INFO") || user_level_is("TRACE");
  for (const std::string_view line : lines_of(log)) {
    if (wants_all || (user_level_is("WARN") && contains(line, "NCCL WARN"))) {
      std::cout << line << '\n';
    }
  }
  std::cout.flush();
}

}  // namespace

NcclLogCapture::NcclLogCapture(Nccl& nccl)
    : nccl_(nccl), file_(::memfd_create("nccl-log", MFD_CLOEXEC | MFD_ALLOW_SEALING)) {
  if (file_ < 0) fail<IoError>("cannot make a file for NCCL's log: {}", std::strerror(errno));
  variables_.emplace_back("NCCL_DEBUG", "INFO");
  variables_.emplace_back("NCCL_DEBUG_SUBSYS", "INIT,ENV,NET,TUNING");
  variables_.emplace_back("NCCL_DEBUG_FILE", path());
  nccl_.reload_log_settings();
}

NcclLogCapture::~NcclLogCapture() {  // NOLINT(bugprone-exception-escape)
  variables_.clear();
  if (!nccl_.reload_log_settings() && variable("NCCL_DEBUG")) {
    log_warning("NCCL_DEBUG has no effect after the SHARP probe: this NCCL reads it only once");
  }
  // An NCCL that cannot reload would log every collective of the run into this memory.
  ::fcntl(file_, F_ADD_SEALS, F_SEAL_GROW);
  replay_for_user(text());
  ::close(file_);
}

std::string NcclLogCapture::path() const {
  return fmt::format("/proc/self/fd/{}", file_);
}

std::string NcclLogCapture::text() const {
  std::ostringstream text;
  text << std::ifstream(path()).rdbuf();
  return text.str();
}

SharpFinding read_nccl_log(std::string_view log, std::string_view collective) {
  const std::string algorithm(chosen_algorithm(log, collective));
  if (algorithm.empty()) return {.detail = "NCCL's log does not say what it chose"};
  const std::string_view machines = word_after(log, " nNodes ");
  // Between machines, NVLS goes through the InfiniBand switch, and NVLS_TREE does not.
  const bool crosses_machines = !machines.empty() && machines != "1";
  if (algorithm.starts_with("COLLNET") || (algorithm == "NVLS" && crosses_machines)) {
    return {SharpKind::infiniband, algorithm};
  }
  if (algorithm.starts_with("NVLS")) return {SharpKind::nvlink, algorithm};
  return {.detail = fmt::format("NCCL chose {}; {}", algorithm, why_not(log, machines))};
}

}  // namespace shardwright
