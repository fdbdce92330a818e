#include <gtest/gtest.h>

#include <set>

#include "ops/known.h"

namespace fulmen::ops {
namespace {

// Overloads count once. In-place forms have no records, and library ops have no decomposition.
TEST(KnownOps, MoreThan250NamesDecompose) {
  std::set<std::string> names;
  for (const std::string& target : known_targets()) {
    if (const OpInfo* info = find_known(target); info->decompose) names.insert(info->name);
  }
  RecordProperty("names", static_cast<int>(names.size()));
  EXPECT_GT(names.size(), 250U);
}

}  // namespace
}  // namespace fulmen::ops
