#include "shardwright/base/file_system.h"

#include "support/expect.h"
#include "support/temp_dir.h"

namespace shardwright::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

class LocalFiles : public ::testing::Test {
 protected:
  FileSystem& files = local_file_system();
  TempDir folder;
};

TEST_F(LocalFiles, CreateReplacesAndAppendAdds) {
  files.write_text(folder / "a", "a longer text");
  files.write_text(folder / "a", "one");
  files.open_to_append(folder / "a")->append(std::as_bytes(std::span(std::string_view(" two"))));
  EXPECT_EQ(files.read_text(folder / "a"), "one two");
}

TEST_F(LocalFiles, ALargeWriteArrivesWholeAndMaps) {
  std::string text((17 << 20) + 3, '\0');
  for (size_t i = 0; i < text.size(); i += 997) text[i] = static_cast<char>(i);
  files.write_text(folder / "a", text);
  const auto file = files.open(folder / "a");
  const auto mapped = file->map();
  EXPECT_TRUE(std::string_view(reinterpret_cast<const char*>(mapped.data()), mapped.size()) ==
              text);
}

TEST_F(LocalFiles, TreesAreListedRenamedAndRemoved) {
  files.create_directories(folder / "b/inner");
  files.write_text(folder / "c", "");
  files.rename(folder / "b", folder / "d");
  files.sync_directory(folder.path());
  EXPECT_THAT(files.list(folder.path()), ElementsAre("c", "d"));
  EXPECT_TRUE(files.open(folder / "c")->map().empty());
  files.remove_all(folder / "d");
  files.remove_all(folder / "d");
  EXPECT_FALSE(files.exists(folder / "d"));
  EXPECT_FALSE(files.exists(folder / "c/below"));
}

TEST_F(LocalFiles, FailuresNameThePathAndTheCause) {
  const Path absent = folder / "absent";
  const auto named = AllOf(HasSubstr(absent.string()), HasSubstr("No such file"));
  EXPECT_THAT(error_of<IoError>([&] { files.open(absent); }), named);
  EXPECT_THAT(error_of<IoError>([&] { files.create(absent / "a"); }), named);
  EXPECT_THAT(error_of<IoError>([&] { files.list(absent); }), named);
  EXPECT_THAT(error_of<IoError>([&] { files.rename(absent, folder / "b"); }), named);
  EXPECT_THAT(error_of<IoError>([&] { files.open(folder.path()); }), HasSubstr("Is a directory"));

  files.write_text(folder / "a", "abc");
  std::array<std::byte, 3> bytes{};
  EXPECT_THAT(error_of<IoError>([&] { files.open(folder / "a")->read(1, bytes); }),
              HasSubstr("ends early, at byte 3"));
}

}  // namespace
}  // namespace shardwright::testing
