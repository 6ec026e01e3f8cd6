shardwright_layer(checkpoint USES comm
  SOURCES checked_file.cpp checkpointer.cpp checksum.cpp cut.cpp file_image.cpp file_writing.cpp
          folder.cpp load.cpp manifest.cpp pieces.cpp reader.cpp save.cpp snapshot.cpp source.cpp
          staging.cpp state.cpp team.cpp writer.cpp)

find_path(XXHASH_INCLUDE_DIR xxhash.h)
if(NOT XXHASH_INCLUDE_DIR)
  message(FATAL_ERROR "xxhash.h was not found. Install xxHash 0.8 or newer (libxxhash-dev), or set "
                      "XXHASH_INCLUDE_DIR to the folder of that header.")
endif()
target_include_directories(shardwright_checkpoint SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
