// Which files a path stands for.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace sparseloom::training {

/// The files that a file name, folder or glob stands for, in the order in which they are read.
std::vector<std::filesystem::path> input_files(const std::string& path);
std::vector<std::filesystem::path> input_files(const std::vector<std::string>& paths);

bool have_same_bytes(const std::filesystem::path& a, const std::filesystem::path& b);

/// A digest of the contents of those files.
std::string digest_files(const std::vector<std::string>& paths);

}  // namespace sparseloom::training
