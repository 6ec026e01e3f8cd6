#include "shardwright/base/file_system.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include "base/check.h"

namespace shardwright {
namespace {

void check_io(std::error_code error, std::string_view action, const Path& path) {
  if (error) fail<IoError>("cannot {} {}: {}", action, path.string(), error.message());
}

/// Runs a system call again if a signal interrupts it, and throws if it fails.
template <typename Call>
auto system_call(std::string_view action, const Path& path, Call call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  if (result < 0) check_io({errno, std::generic_category()}, action, path);
  return result;
}

class Descriptor {
 public:
  Descriptor(const Path& path, int flags)
      : path_(path), number_(system_call("open", path, [&] {
          return ::open(path.c_str(), flags | O_CLOEXEC, 0666);
        })) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { ::close(number_); }

  int number() const { return number_; }
  const Path& path() const { return path_; }
  void sync() const {
    system_call("sync", path_, [&] { return ::fsync(number_); });
  }

 private:
  Path path_;
  int number_;
};

class LocalReadableFile final : public ReadableFile {
 public:
  explicit LocalReadableFile(const Path& path) : file_(path, O_RDONLY) {
    struct stat status {};
    system_call("measure", path, [&] { return ::fstat(file_.number(), &status); });
    if (S_ISDIR(status.st_mode)) check_io({EISDIR, std::generic_category()}, "read", path);
    size_ = status.st_size;
  }
  ~LocalReadableFile() override {
    if (mapping_ != nullptr) ::munmap(mapping_, size_);
  }

  uint64_t size() const override { return size_; }

  void read(uint64_t offset, std::span<std::byte> into) const override {
    while (!into.empty()) {
      const ssize_t count = system_call("read", file_.path(), [&] {
        return ::pread(file_.number(), into.data(), into.size(), static_cast<off_t>(offset));
      });
      if (count == 0) fail<IoError>("{} ends early, at byte {}", file_.path().string(), offset);
      offset += count;
      into = into.subspan(count);
    }
  }

  std::span<const std::byte> map() override {
    if (mapping_ == nullptr && size_ > 0) {
      void* mapping = ::mmap(nullptr, size_, PROT_READ, MAP_SHARED, file_.number(), 0);
      if (mapping == MAP_FAILED) check_io({errno, std::generic_category()}, "map", file_.path());
      mapping_ = mapping;
    }
    return {static_cast<const std::byte*>(mapping_), size_};
  }

 private:
  Descriptor file_;
  uint64_t size_ = 0;
  void* mapping_ = nullptr;
};

class LocalWritableFile final : public WritableFile {
 public:
  LocalWritableFile(const Path& path, int flags) : file_(path, O_WRONLY | O_CREAT | flags) {}

  void append(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t count = system_call("write", file_.path(), [&] {
        return ::write(file_.number(), bytes.data(), std::min(bytes.size(), kWriteBehindBytes));
      });
      bytes = bytes.subspan(count);
      unsent_bytes_ += count;
      if (unsent_bytes_ >= kWriteBehindBytes) start_writeback();
    }
  }

  void sync() override { file_.sync(); }

 private:
  static constexpr size_t kWriteBehindBytes = 8 << 20;

  /// Left alone, the disk would idle until sync(). Only a hint: sync() reports any failure.
  void start_writeback() {
    unsent_bytes_ = 0;
#ifdef __linux__
    ::sync_file_range(file_.number(), 0, 0, SYNC_FILE_RANGE_WRITE);
#endif
  }

  Descriptor file_;
  size_t unsent_bytes_ = 0;
};

class LocalFileSystem final : public FileSystem {
 public:
  std::unique_ptr<ReadableFile> open(const Path& path) override {
    return std::make_unique<LocalReadableFile>(path);
  }

  std::unique_ptr<WritableFile> create(const Path& path) override {
    return std::make_unique<LocalWritableFile>(path, O_TRUNC);
  }

  std::unique_ptr<WritableFile> open_to_append(const Path& path) override {
    return std::make_unique<LocalWritableFile>(path, O_APPEND);
  }

  bool exists(const Path& path) override {
    std::error_code error;
    const bool found = std::filesystem::exists(path, error);
    check_io(error, "look for", path);
    return found;
  }

  std::vector<std::string> list(const Path& directory) override {
    std::error_code error;
    std::vector<std::string> names;
    for (std::filesystem::directory_iterator entry(directory, error), end; !error && entry != end;
         entry.increment(error)) {
      names.push_back(entry->path().filename().string());
    }
    check_io(error, "list", directory);
    std::sort(names.begin(), names.end());
    return names;
  }

  void create_directories(const Path& directory) override {
    std::error_code error;
    std::filesystem::create_directories(directory, error);
    check_io(error, "create", directory);
  }

  void rename(const Path& from, const Path& to) override {
    std::error_code error;
    std::filesystem::rename(from, to, error);
    check_io(error, "rename " + from.string() + " to", to);
  }

  void remove_all(const Path& path) override {
    std::error_code error;
    std::filesystem::remove_all(path, error);
    check_io(error, "remove", path);
  }

  void sync_directory(const Path& directory) override {
    Descriptor(directory, O_RDONLY | O_DIRECTORY).sync();
  }
};

}  // namespace

std::string FileSystem::read_text(const Path& path) {
  const auto file = open(path);
  std::string text(file->size(), '\0');
  file->read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void FileSystem::write_text(const Path& path, std::string_view text) {
  const auto file = create(path);
  file->append(std::as_bytes(std::span(text)));
  file->sync();
}

FileSystem& local_file_system() {
  static LocalFileSystem files;
  return files;
}

}  // namespace shardwright
