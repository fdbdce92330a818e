// Selection, shown on the template of docs/internals/adding-a-template.md.
#include "fusion/kernel.h"
#include "kernel_harness.h"
#include "runtime/kernel.h"

namespace fulmen::kernels {
const Template& row_scan_template();
}

namespace fulmen::testing {
namespace {

using namespace kernels;

const OpInfo kCummax = {.module = "ltorch", .name = "cummax", .target = "aten::cummax", .shape = [](const Args& args) {
                          const Value& x = args[0].tensor();
                          return std::vector{contiguous_type(x.dtype(), x.device(), x.sizes()),
                                             contiguous_type(DType::kI64, x.device(), x.sizes())};
                        }};

struct FixedLibrary final : Template {
  explicit FixedLibrary(double time) : Template("library", kLibrary), time(time) {}
  bool handles(const Op& /*op*/) const override { return true; }
  Answer propose(const Site& /*site*/) const override { return Candidates{{.time = time}}; }
  double time;
};

class Templates : public ::testing::Test {
 protected:
  Templates() {
    s.options.templates.push_back(&row_scan_template());
    s.options.record = &record;
  }

  void scan(const Value& x, int dim = 1) {
    for (const Value& result : s.b.emit(kCummax, {x, dim})) s.output(result);
  }

  // Of the first op, each as "name:configuration" or "name, as reason".
  std::vector<std::string> verdicts() {
    record.clear();
    s.fused();
    std::vector<std::string> texts;
    for (const Verdict& each : record.at(0).verdicts)
      texts.push_back(each.refusal.empty() ? cat(each.name, ":", each.configuration)
                                           : cat(each.name, ", as ", each.refusal));
    return texts;
  }

  Sketch s;
  std::vector<Selection> record;
};

using Texts = std::vector<std::string>;

TEST_F(Templates, TheExampleRunsInEachConfigurationAtAnySize) {
  if (!cpu_compiler_available()) GTEST_SKIP() << "no C++ compiler";
  Value x = s.input(DType::kF32, {3, s.symbol(5)}, {1, 9, 3, 4, 5, 6, 7, 8, 2, 5, 11, 8, 4, 14, 0});
  scan(ops::transpose(s.b, x, 0, 1));
  for (const char* configuration : {"rows1", "rows4"}) {
    s.options.forced["row_scan"] = configuration;
    EXPECT_EQ(verdicts()[0], cat("row_scan:", configuration));
    EXPECT_EQ(s.count_kernels(), 1);
    std::vector<Elements> results = s.run();
    EXPECT_EQ(results[0], (Elements{1, 6, 11, 9, 9, 9, 3, 8, 8, 4, 4, 14, 5, 5, 5}));
    EXPECT_EQ(results[1], (Elements{0, 1, 2, 0, 0, 0, 0, 1, 1, 0, 0, 2, 0, 1, 1}));
  }
}

TEST_F(Templates, TheLeastEstimateUnderTheTargetWins) {
  scan(s.input(DType::kF32, {256, 256}));
  s.options.target.cpu.cores = 16;
  EXPECT_EQ(verdicts(), (Texts{"row_scan:rows4", "pytorch:", "row_scan:rows1"}));
  s.options.target.cpu.cores = 1;
  EXPECT_EQ(verdicts()[0], "pytorch:");
  EXPECT_EQ(s.count_kernels(), 0);
}

TEST_F(Templates, ALibraryTemplateTakesThePlaceOfPyTorch) {
  scan(s.input(DType::kF32, {8, 8}));
  FixedLibrary library(0);
  s.options.templates.push_back(&library);
  EXPECT_EQ(verdicts(), (Texts{"library:", "row_scan:rows4", "row_scan:rows1"}));
  EXPECT_EQ(s.count_kernels(), 0);
  s.options.forced["row_scan"] = "";
  EXPECT_EQ(verdicts(), (Texts{"row_scan:rows4", "row_scan:rows1", "library:"}));
}

TEST_F(Templates, ForcingDoesNotOverruleARefusal) {
  scan(s.input(DType::kF32, {8, 8}), 0);
  s.options.forced["row_scan"] = "";
  EXPECT_EQ(verdicts(), (Texts{"pytorch:", "row_scan, as it scans only the rows of a matrix"}));
}

TEST_F(Templates, AConfigurationThatIsNotOfferedIsReported) {
  scan(s.input(DType::kF32, {8, 8}));
  s.options.forced["row_scan"] = "rows3";
  EXPECT_EQ(verdicts(), (Texts{"pytorch:", "row_scan, as it does not offer the configuration rows3"}));
}

TEST_F(Templates, OnlyEqualInstancesShareTheirCode) {
  for (int rows : {2, 2, 3}) scan(s.input(DType::kF32, {rows, s.symbol(5)}));
  auto texts = [&](const char* configuration) {
    s.options.forced["row_scan"] = configuration;
    Texts all;
    for (const OpRef& op : s.fused().ops) all.push_back(fusion::print(fusion::fusion_of(*op)));
    return all;
  };
  Texts one = texts("rows1");
  EXPECT_EQ(one.at(0), one.at(1));
  EXPECT_NE(one.at(0), one.at(2));
  EXPECT_NE(one.at(0), texts("rows4").at(0));
}

}  // namespace
}  // namespace fulmen::testing
