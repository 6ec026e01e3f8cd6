// shardwright-rank: one rank of a job that the shardwright command has prepared.

#include <c10/util/Logging.h>

#include <iostream>

#include "train/rank.h"

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc != 4) {
    std::cerr << "shardwright-rank is started by `shardwright train`, not by hand\n";
    return 2;
  }
  c10::initLogging();  // reads TORCH_CPP_LOG_LEVEL, as `import torch` does
  shardwright::run_rank(argv[1], argv[2], argv[3], shardwright::model_of);
}
