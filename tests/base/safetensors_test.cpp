#include "shardwright/base/safetensors.h"

#include "support/expect.h"
#include "support/temp_dir.h"

namespace shardwright::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

std::string text_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

std::string with_length(const std::string& json) {
  return text_of(at::full({1}, std::ssize(json), at::kLong)) + json;
}

class Safetensors : public ::testing::Test {
 protected:
  SafetensorsFile open(const std::string& bytes) {
    local_file_system().write_text(folder_ / "w.safetensors", bytes);
    return SafetensorsFile(folder_ / "w.safetensors");
  }

  std::string error(const std::string& bytes) {
    return error_of([&] { open(bytes); });
  }

 private:
  TempDir folder_;
};

TEST_F(Safetensors, WhatIsWrittenIsReadWholeOrByRows) {
  const at::Tensor matrix = at::randn({5, 3});
  const at::Tensor scalar = at::full({}, 2.5, at::kBFloat16);
  const std::string header = safetensors_header(
      {{"matrix", at::kFloat, {5, 3}}, {"empty", at::kLong, {0, 2}}, {"a", at::kBFloat16, {}}},
      {{"note", "[[[[[[[[[[ \" ]"}});
  EXPECT_EQ(header.size() % 8, 0);
  const SafetensorsFile file = open(header + text_of(matrix) + text_of(scalar));
  EXPECT_EQ(file.metadata().at("note"), "[[[[[[[[[[ \" ]");
  EXPECT_TRUE(file.read("matrix").equal(matrix));
  EXPECT_TRUE(file.read("a").equal(scalar));
  EXPECT_EQ(file.read("empty").sizes(), at::IntArrayRef({0, 2}));

  for (const auto dtype : {at::kFloat, at::kDouble}) {
    const at::Tensor rows = at::empty({2, 3}, dtype);
    file.read_rows("matrix", {2, 4}, rows);
    EXPECT_TRUE(rows.equal(matrix.slice(0, 2, 4).to(dtype)));
    EXPECT_THROW(file.read_rows("matrix", {4, 6}, rows), Error);
  }
  EXPECT_THAT(error_of([&] { file.read("absent"); }), HasSubstr("holds no tensor absent"));
}

TEST_F(Safetensors, AFileCutAnywhereIsNamed) {
  const std::string whole = safetensors_header({{"w", at::kFloat, {2}}}, {}) + "12345678";
  for (const size_t size : {size_t{0}, size_t{7}, size_t{20}, whole.size() - 1}) {
    EXPECT_THAT(error(whole.substr(0, size)),
                AllOf(HasSubstr("w.safetensors"), HasSubstr("cut short")));
  }
  EXPECT_THAT(error(whole + "x"), HasSubstr("after its last tensor"));
}

TEST_F(Safetensors, MalformedHeadersAreRefused) {
  const auto entry = [](const std::string& dtype, const std::string& shape) {
    return R"({"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":[0,4]})";
  };
  const auto of_one = [&](const std::string& tensor) {
    return error(with_length("{\"w\":" + tensor + "}") + "1234");
  };
  EXPECT_THAT(of_one(entry("F33", "[1]")), HasSubstr("unknown dtype"));
  EXPECT_THAT(of_one(entry("F32", "[2]")), HasSubstr("does not fit its shape"));
  EXPECT_THAT(of_one(entry("F32", "[-1,-1]")), HasSubstr("not a whole number"));
  EXPECT_THAT(of_one(entry("F32", "[4611686018427387905,4]")), HasSubstr("too large"));
  EXPECT_THAT(of_one(entry("F32", "[1]") + ",\"v\":" + entry("F32", "[1]")), HasSubstr("overlap"));
  EXPECT_THAT(of_one("3"), HasSubstr("malformed"));
  EXPECT_THAT(of_one(std::string(100'000, '[')), HasSubstr("nested"));
  EXPECT_THAT(error("version https://git-lfs"), HasSubstr("does not start with a header"));
}

}  // namespace
}  // namespace shardwright::testing
