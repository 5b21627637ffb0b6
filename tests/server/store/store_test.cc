// --store and --preload, on servers in this process. test_crashes.py kills real ones.
#include "server/store/store.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_replace.h"
#include "kernels/formats/names.h"
#include "server/weights/version.h"
#include "tests/server/scratch.h"
#include "tests/server/test_server.h"

namespace blockgemm::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr const char* kCorruptEntries = "blockgemm_store_corrupt_entries_total";

std::string ReadFile(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator(file), {}};
}

void WriteFile(const fs::path& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

void FlipLastBit(const fs::path& path) {
  std::string bytes = ReadFile(path);
  bytes.back() ^= 1;
  WriteFile(path, bytes);
}

int64_t CountFiles(const fs::path& folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

fs::path EntryOf(const fs::path& store, std::string_view name) {
  return store / "weights" / server::EntryFileName(name);
}

std::vector<std::string> NamesOn(const TestServer& host) {
  std::vector<std::string> names;
  for (const WeightInfo& info : Must(host.client.List())) names.push_back(info.name);
  return names;
}

template <typename... Parts>
void ExpectNoStart(const server::Options& options, const Parts&... parts) {
  EXPECT_THAT([&] { TestServer{options}; },
              testing::ThrowsMessage<std::runtime_error>(AllOf(testing::_, HasSubstr(parts)...)));
}

class Store : public testing::Test {
 protected:
  const Scratch scratch_;
  const fs::path root_ = scratch_.path();
  const fs::path store_ = root_ / "store";
  const fs::path base_ = root_ / "base";
  const server::Options stored_ = {.store = store_};
  const server::Options both_ = {.store = store_, .preload = base_};
};

TEST_F(Store, EveryFormatAndQComesBackWithTheSameBits) {
  const Constant x(3, 161, 1.5F);
  const auto multiply = [&x](const TestServer& host, const WeightInfo& info) {
    GemmRequest request = x.On(info.name);
    request.version = info.version;
    request.group_rows = {1, 2};
    return BitsOf(Must(host.client.Gemm(request)));
  };
  std::vector<std::pair<WeightInfo, Bytes>> before;
  {
    const TestServer host(stored_);
    Random random(1);
    for (const WeightShape& shape : EveryKind(130, 161, 2)) {
      for (const Recipe& recipe : LegalRecipes(shape.format)) {
        TestWeight weight = RandomWeight(shape, Values::kNormal, random);
        WeightOptions& options = weight.options;
        options.bias = SmallIntegers(shape.l * shape.n, random);
        options.activation = Must(ParseActivation(ToString(recipe)));
        if (recipe.source == ScaleSource::kGiven) options.activation.input_scale = {{0.5F, 2}};
        if (InfoOf(shape.format).has_global_scale) options.segment_rows = {100, 30};
        const WeightInfo info =
            Must(host.client.Upload(UploadOf(std::to_string(before.size()), weight)));
        before.emplace_back(info, multiply(host, info));
      }
    }
  }
  const TestServer host(stored_);
  EXPECT_THAT(host.server->warnings(), IsEmpty());
  for (const auto& [info, bits] : before) EXPECT_EQ(multiply(host, info), bits) << info.name;
}

// Their measured global scales lie outside the range in which a caller may give one.
TEST_F(Store, DenseWeightsOfExtremeMagnitudeComeBack) {
  std::vector<std::string> names;
  {
    const TestServer host(stored_);
    for (const WeightShape& shape : EveryKind(2, 32)) {
      if (!InfoOf(shape).has_global_scale) continue;
      for (const float value : {0.0F, 0x1p127F}) {
        const TestWeight weight = {
            {.shape = shape}, DType::kF32, Dense(DType::kF32, std::vector(64, value))};
        names.push_back(
            Must(host.client.Upload(UploadOf(std::to_string(names.size()), weight))).name);
      }
    }
  }
  EXPECT_THAT(NamesOn(TestServer(stored_)), testing::UnorderedElementsAreArray(names));
}

TEST_F(Store, EightUploadsOfOneNameAllSucceedAndLeaveTheEntryThatIsServed) {
  for (int round = 0; round < 5; ++round) {
    std::string served;
    {
      const TestServer host(stored_);
      std::vector<std::future<std::string>> uploads;
      for (int i = 0; i < 8; ++i) {
        uploads.push_back(std::async(std::launch::async, [&host, i] {
          return host.Upload("w", ShapeOf(Format::kMxfp4, 130 + i, 64), i).info.version;
        }));
      }
      std::vector<std::string> versions;
      for (auto& upload : uploads) versions.push_back(upload.get());
      served = Must(host.client.Get("w")).version;
      EXPECT_THAT(versions, Contains(served));
      EXPECT_EQ(CountFiles(store_ / "weights"), 1);
    }
    EXPECT_EQ(Must(TestServer(stored_).client.Get("w")).version, served);
  }
}

TEST_F(Store, NamesNeverBecomePaths) {
  const std::vector<std::string> names = {".",   "..",   "../../out",          "/", "A", "a",
                                          "a/b", "lock", std::string(256, 'z')};
  {
    const TestServer host(stored_);
    for (const std::string& name : names) host.UploadOnes(name, 1, 32);
  }
  EXPECT_EQ(CountFiles(root_), 1);
  EXPECT_EQ(CountFiles(store_ / "weights"), names.size());
  EXPECT_EQ(NamesOn(TestServer(stored_)), names);
}

TEST_F(Store, ARefusedUploadLeavesTheOldWeightAndNoFile) {
  {
    const TestServer host(stored_);
    host.UploadOnes("w", 16, 64);
    TestWeight bad = Ones(ShapeOf(Format::kMxfp4, 300, 64));
    bad.scales.back() = 0xFF;
    EXPECT_THAT(host.client.Upload(UploadOf("w", bad)).status(), IsInvalid("row 299"));

    rlimit usual = {};
    getrlimit(RLIMIT_FSIZE, &usual);
    const absl::Cleanup restore = [usual] { setrlimit(RLIMIT_FSIZE, &usual); };
    const rlimit small = {1 << 16, usual.rlim_max};
    (void)std::signal(SIGXFSZ, SIG_IGN);
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
    const TestWeight large = Ones(ShapeOf(Format::kMxfp4, 4096, 64));
    EXPECT_THAT(host.client.Upload(UploadOf("w", large)).status(),
                IsError(StatusCode::kResourceExhausted, "cannot write"));

    EXPECT_EQ(Must(host.client.Get("w")).shape.n, 16);
    EXPECT_EQ(CountFiles(store_ / "weights"), 1);
  }
  EXPECT_EQ(Must(TestServer(stored_).client.Get("w")).shape.n, 16);
}

TEST_F(Store, ASecondWriterIsRefusedAndAReaderIsNot) {
  const TestServer first(stored_);
  first.UploadOnes("w", 1, 32);
  ExpectNoStart(stored_, "another server is writing", store_.string());
  EXPECT_THAT(NamesOn(TestServer({.preload = store_})), ElementsAre("w"));
}

TEST_F(Store, ACorruptEntryIsSetAsideAndReportedUntilItIsRemoved) {
  for (const char* name : {"bad", "good"}) TestServer(stored_).UploadOnes(name, 16, 64);
  FlipLastBit(EntryOf(store_, "bad"));
  const std::string damaged = ReadFile(EntryOf(store_, "bad"));
  const fs::path aside = store_ / "corrupt" / (server::EntryFileName("bad") + ".1");
  for (const char* news : {"weight bad: its checksum", "was set aside"}) {
    const TestServer host(stored_);
    EXPECT_THAT(NamesOn(host), ElementsAre("good"));
    EXPECT_THAT(ValuesOf(Must(host.client.Gemm(Constant(1, 64, 6).On("good")))), Each(384));
    EXPECT_THAT(host.server->warnings(),
                ElementsAre(AllOf(HasSubstr(news), HasSubstr(aside.string()))));
    EXPECT_EQ(host.Metric(kCorruptEntries), 1);
    EXPECT_EQ(ReadFile(aside), damaged);
  }
  fs::remove(aside);
  EXPECT_EQ(TestServer(stored_).Metric(kCorruptEntries), 0);
}

TEST_F(Store, NoChangedByteAndNoChangedLengthGoesUnnoticed) {
  Random random(1);
  TestWeight weight = RandomWeight(ShapeOf(Format::kNvfp4, 3, 17, 2), Values::kNormal, random);
  weight.options.bias = SmallIntegers(6, random);
  weight.options.segment_rows = {1, 2};
  weight.options.activation.input_scale = {{0.5F, 2}};
  Must(TestServer(stored_).client.Upload(UploadOf("w", weight)));
  const fs::path file = EntryOf(store_, "w");
  const std::string whole = ReadFile(file);

  const auto accepts = [&file](const std::string& bytes) {
    fs::remove(file);  // Some file systems flush a file that is truncated and rewritten.
    WriteFile(file, bytes);
    const auto entry = server::EntryReader::Open(file);
    absl::Status status = entry.status();
    if (entry.ok()) {
      const server::VersionedSource versioned(*entry);
      status = ForEachSlab(versioned, 1, [](const WeightSlab&, int) { return absl::OkStatus(); });
      if (status.ok()) return entry->name() == "w" && versioned.Version() == entry->checksum();
    }
    EXPECT_TRUE(absl::IsDataLoss(status) || absl::IsUnimplemented(status)) << status;
    return false;
  };
  ASSERT_TRUE(accepts(whole));
  EXPECT_FALSE(accepts(whole + '\0'));
  for (size_t i = 0; i < whole.size(); ++i) {
    EXPECT_FALSE(accepts(whole.substr(0, i))) << i;
    for (const int bit : {0, 3, 7}) {
      std::string changed = whole;
      changed[i] = static_cast<char>(changed[i] ^ (1 << bit));
      EXPECT_FALSE(accepts(changed)) << "byte " << i << ", bit " << bit;
    }
  }
}

TEST_F(Store, AnEntryUnderAnotherFileNameIsCorruptAndOtherFilesAreLeftAlone) {
  TestServer(stored_).UploadOnes("w", 1, 32);
  fs::copy(EntryOf(store_, "w"), EntryOf(store_, "other"));
  for (const char* name : {"model.safetensors", "notes.unfinished"})
    WriteFile(store_ / "weights" / name, "mine");
  const TestServer host(stored_);
  EXPECT_THAT(NamesOn(host), ElementsAre("w"));
  EXPECT_THAT(host.server->warnings(),
              ElementsAre(HasSubstr("model.safetensors"), HasSubstr("notes.unfinished"),
                          HasSubstr("whose file this is not")));
  EXPECT_EQ(CountFiles(store_ / "weights"), 3);
}

TEST_F(Store, AnEntryOfANewerFormatStopsTheStartAndIsLeftUntouched) {
  TestServer(stored_).UploadOnes("w", 1, 32);
  const fs::path file = EntryOf(store_, "w");
  const std::string newer = absl::StrReplaceAll(
      ReadFile(file), {{R"(store_version":"1")", R"(store_version":"3")"}, {"mxfp4", "mxfp2"}});
  WriteFile(file, newer);
  ExpectNoStart(stored_, file.string(), "format version 3", "reads up to 2");
  ExpectNoStart({.preload = store_}, "format version 3");
  EXPECT_EQ(ReadFile(file), newer);
}

TEST_F(Store, AnEntryThatDoesNotFitStopsTheStartAndIsKept) {
  TestServer(stored_).UploadOnes("w", 256, 256);
  ExpectNoStart({.store = store_, .max_weight_bytes = 1000}, "weight w", "max_weight_bytes");
  EXPECT_THAT(NamesOn(TestServer(stored_)), ElementsAre("w"));
}

TEST_F(Store, TunedTacticsAreKeptAndPreloaded) {
  const TacticQuery query = {.weight = ShapeOf(Format::kMxfp4, 16, 64), .m = 2};
  const Problem problem = {ShapeOf(Format::kMxfp4, 16, 64), false, 2, 1,
                           DefaultRecipe(Format::kMxfp4)};
  const auto tuned_on = [&](const server::Options& options) {
    return TestServer(options).server->engine().planner().tuned().Find(problem);
  };
  const std::string best = Must(TestServer(stored_).client.Tune(query, true));
  EXPECT_EQ(tuned_on(stored_), best);
  EXPECT_EQ(tuned_on({.preload = store_}), best);

  WriteFile(store_ / "tuning.json", "{");
  EXPECT_EQ(tuned_on(stored_), std::nullopt);
  EXPECT_EQ(ReadFile(store_ / "corrupt/tuning.json.1"), "{");
}

TEST_F(Store, APreloadedFolderIsNeverWritten) {
  for (const char* name : {"bad", "deleted", "replaced"})
    TestServer({.store = base_}).UploadOnes(name, 16, 64);
  FlipLastBit(EntryOf(base_, "bad"));
  for (int start = 0; start < 2; ++start) {
    const TestServer host({.preload = base_});
    EXPECT_THAT(NamesOn(host), ElementsAre("deleted", "replaced"));
    EXPECT_EQ(Must(host.client.Get("replaced")).shape.n, 16);
    EXPECT_THAT(host.server->warnings(), ElementsAre(HasSubstr("left where it is")));
    EXPECT_EQ(host.Metric(kCorruptEntries), 1);
    Must(host.client.Delete("deleted"));
    host.UploadOnes("replaced", 32, 64);
    host.UploadOnes("added", 16, 64);
  }
}

TEST_F(Store, ItsChangesToPreloadedWeightsAreNeverUndoneByAStart) {
  TestServer({.store = base_}).UploadOnes("w", 16, 64);
  {
    const TestServer host(both_);
    EXPECT_THAT(host.client.Delete("w"), IsError(StatusCode::kFailedPrecondition, "--preload"));
    host.UploadOnes("w", 32, 64);
  }
  EXPECT_EQ(Must(TestServer(both_).client.Get("w")).shape.n, 32);
  FlipLastBit(EntryOf(store_, "w"));
  for (int start = 0; start < 2; ++start) EXPECT_THAT(NamesOn(TestServer(both_)), IsEmpty());
}

TEST_F(Store, WrongFoldersAreRefused) {
  ExpectNoStart({.preload = base_}, base_.string(), "is not a store");
  EXPECT_THAT(NamesOn(TestServer({.store = base_.string() + "/"})), IsEmpty());
  ExpectNoStart({.store = base_, .preload = base_ / "."}, "both name");
  ExpectNoStart({.store = base_ / "lock"}, "Not a directory");
}

}  // namespace
}  // namespace blockgemm::test
