#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "training/config/load.h"
#include "training/data/cache.h"

namespace sparseloom::training {

/// A test with a folder of its own.
class FolderTest : public testing::Test {
 protected:
  void SetUp() override { std::filesystem::create_directories(folder_); }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::filesystem::path write(const std::string& name, std::string_view content) const {
    std::filesystem::remove(folder_ / name);  // Truncating a file would wait for the disk.
    std::ofstream(folder_ / name, std::ios::binary) << content;
    return folder_ / name;
  }

  Cache build(std::string_view config, const std::vector<std::string>& overrides = {}) const {
    return build_cache(
        DataSpec(load_config(write("config.json", config), overrides), Task::kBinary), folder_);
  }

  std::filesystem::path folder_ = concat(testing::TempDir(), "sparseloom-", getpid());
};

}  // namespace sparseloom::training
