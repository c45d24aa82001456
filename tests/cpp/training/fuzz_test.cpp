// Seeded mutations of valid inputs must be read or refused with a UserError: no other exception,
// crash, hang or sanitizer report. SPARSELOOM_FUZZ_ROUNDS asks for a longer run.
#include <cstdlib>
#include <sstream>

#include "tests/cpp/training/folder.h"
#include "training/init/init.h"
#include "training/io/storage/hash.h"

namespace sparseloom::training {
namespace {

constexpr std::string_view kConfig = R"({
  "version": 1, /* a comment */
  "data": {"train": ["rows"], "valid": 0.25, "label": "y", "time": "when", "weight": "n"},
  "tables": {"a": {"min_count": 1}, "b": {"hash_buckets": 7}},
  "features": {
    "user": {"table": "a"}, "tags": {"table": "b", "weight_separator": ":"},
    "n": {"type": "number", "transform": "log", "missing_flag": true},
    "q": {"type": "buckets", "column": "n", "table": "a", "buckets": 3},
    "when": {"type": "date", "table": "a", "parts": ["year", "hour"]},
    "pair": {"type": "cross", "columns": ["user", "n"], "table": "b"},
    "past": {"type": "history", "column": "n", "user": "user", "table": "a", "length": 2}
  }
})";

constexpr std::string_view kGraphConfig = R"({
  "data": {"train": "rows", "label": "y", "graph": {"edges": "edges"}},
  "features": {"n": {"type": "number"}}
})";

constexpr std::string_view kCsv =
    "user,tags,n,when,y\n\"a\nb\",p:1|q:2,1.5,2024-01-31T10:00:00+01:00,1\n"
    "c,,\"1,234.5\",13/02/2024 1:05 PM,0\n\nc,q,3,1700000000,yes\nd,p,4,5 Mar 2024,no\n";

constexpr std::string_view kJsonLines =
    R"({"user": "a", "tags": ["p:1", "q"], "n": 1.5, "when": "2024-01-31", "y": true})"
    "\n"
    R"({"user": 7, "tags": null, "n": 2, "when": 1700000000, "y": 0, "z": {"k": [[NaN]]}})";

std::string mutate(std::string text, Random& random) {
  static const std::vector<std::string> kPieces = {"\"",
                                                   "\n",
                                                   "\r",
                                                   ",",
                                                   ";",
                                                   "\t",
                                                   " ",
                                                   "::",
                                                   "{",
                                                   "}",
                                                   "[",
                                                   "]",
                                                   "[]",
                                                   "{}",
                                                   "\"\"",
                                                   "null",
                                                   "true",
                                                   "-",
                                                   ".",
                                                   "0",
                                                   "1e308",
                                                   "1e-320",
                                                   "nan",
                                                   "2147483648",
                                                   "99999999999999999999",
                                                   "\xFF\xFE",
                                                   "\xEF\xBB\xBF",
                                                   "\xC3",
                                                   "\x1F",
                                                   "\\",
                                                   "%",
                                                   "/*",
                                                   "\\u0000",
                                                   std::string(1, '\0')};
  for (uint64_t edits = 1 + random.below(3); edits > 0 && !text.empty(); --edits) {
    const size_t at = random.below(text.size());
    const std::string& piece = kPieces[random.below(kPieces.size())];
    switch (random.below(6)) {
      case 0:
        text[at] = static_cast<char>(random.next());
        break;
      case 1:
        text.erase(at, random.below(8) == 0 ? text.size() : random.below(12));
        break;
      case 2:
        text.insert(at, text.substr(random.below(text.size()), random.below(40)));
        break;
      case 3:
        text.insert(at, piece);
        break;
      default:  // A whole value, which more often leaves the syntax intact.
        if (const size_t start = text.find_first_of(" ,", at); start != std::string::npos) {
          text.replace(start + 1, text.find_first_of(" ,}\n", start + 1) - start - 1, piece);
        }
    }
  }
  return text;
}

class Fuzz : public FolderTest {
 protected:
  template <typename Read>
  void fuzz(std::string_view valid, const Read& read, bool is_checksummed = false) {
    const char* setting = std::getenv("SPARSELOOM_FUZZ_ROUNDS");
    const int rounds = setting == nullptr ? 200 : std::stoi(setting);
    read(std::string(valid));
    Random random(0);
    int refused = 0;
    for (int round = 0; round < rounds; ++round) {
      const std::string input = mutate(std::string(valid), random);
      try {
        read(input);
      } catch (const UserError&) {
        ++refused;
      } catch (const std::exception& error) {
        ADD_FAILURE() << error.what() << " for " << testing::PrintToString(input);
      }
    }
    EXPECT_GT(refused, 0);
    // Under a checksum, only a mutation that happens to change nothing gets through.
    EXPECT_TRUE(is_checksummed || refused < rounds);
  }

  void fuzz_file(const std::string& name, std::string_view valid, std::string_view config) {
    write("rows", kCsv);
    fuzz(valid, [&](const std::string& input) {
      write(name, input);
      build(config);
    });
  }
};

TEST_F(Fuzz, Config) {
  write("rows", kCsv);
  fuzz(kConfig, [&](const std::string& input) { build(input); });
}

TEST_F(Fuzz, Overrides) {
  write("rows", kCsv);
  fuzz(R"(features.when.parts[1]="day")",
       [&](const std::string& input) { build(kConfig, {input}); });
  fuzz(
      R"(data={"train": ")" + (folder_ / "rows").string() +
          R"(", "label": "y", "time": "when", "split_by_time": true, "test": 0.5, "missing": "x"})",
      [&](const std::string& input) {
        DataSpec(load_config(folder_ / "config.json", {input}), Task::kBinary);
      });
}

TEST_F(Fuzz, Csv) { fuzz_file("rows", kCsv, kConfig); }

TEST_F(Fuzz, JsonLines) { fuzz_file("rows", kJsonLines, kConfig); }

TEST_F(Fuzz, EdgeList) { fuzz_file("edges", "# edges\n0 1 0.5\n3 2 1\n2 2 7\n", kGraphConfig); }

TEST_F(Fuzz, MatrixMarket) {
  fuzz_file("edges",
            "%%MatrixMarket matrix coordinate real symmetric\n% a comment\n4 4 3\n"
            "2 1 0.5\n3 3 -1e3\n4 2 7\n",
            kGraphConfig);
}

TEST_F(Fuzz, Init) {
  fuzz(kCsv, [&](const std::string& input) { initial_config({write("rows", input), "y"}); });
}

TEST_F(Fuzz, StoredEncoder) {
  write("rows", kCsv);
  RecordFile file = RecordFile::create(folder_);
  build(kConfig).encoding->save(file);
  file.publish(folder_ / "encoder", /*durable=*/false);
  const std::string valid =
      (std::ostringstream() << std::ifstream(folder_ / "encoder").rdbuf()).str();
  const auto load = [&](const std::string& input) {
    const RecordFile damaged = RecordFile::open(write("encoder", input));
    EXPECT_EQ(Encoding::load(damaged, damaged.last()).schema.features.size(), 7);
  };
  fuzz(valid, load, /*is_checksummed=*/true);
}

}  // namespace
}  // namespace sparseloom::training
