// Small files that are read and replaced whole. A failure throws an Error whose message follows the file's name.
#pragma once
#include <functional>
#include <string>

namespace convprim {

bool file_exists(const std::string& path);
std::string read_file(const std::string& path, size_t most_bytes);

// Gives the file the bytes that `change` makes of its old ones, which are none if it does not exist. Readers see the
// old file or the new one, and writers take turns. Links to it, its mode and its owner stay, and a read-only file is
// refused.
void rewrite_file(const std::string& path, size_t most_bytes,
                  const std::function<std::string(const std::string&)>& change);

}  // namespace convprim
