#pragma once

#include <list>

#include "comm/nccl_seam.h"
#include "comm/scoped_variable.h"
#include "shardwright/comm/sharp.h"

/// No call of NCCL's says whether SHARP is in use. Only its log does.
namespace shardwright {

/// Turns NCCL's log on, into memory, while it lives. A user who had asked for that log gets those
/// lines on standard output at the end.
class NcclLogCapture {
 public:
  explicit NcclLogCapture(Nccl& nccl);
  NcclLogCapture(const NcclLogCapture&) = delete;
  NcclLogCapture& operator=(const NcclLogCapture&) = delete;
  ~NcclLogCapture();

  std::string text() const;

 private:
  std::string path() const;

  Nccl& nccl_;
  int file_;
  std::list<ScopedVariable> variables_;
};

struct SharpFinding {
  SharpKind kind = SharpKind::none;
  std::string detail;  ///< NCCL's algorithm if it is in use, else why it is not
};

/// `log` is of a group's rank 0, from its start to one `collective`, in NCCL's spelling:
/// "ReduceScatter" or "AllReduce".
SharpFinding read_nccl_log(std::string_view log, std::string_view collective);

}  // namespace shardwright
