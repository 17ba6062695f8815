// The tuning file, whose format is in docs/tuning.md. Failures throw an Error that names the file and the cause.
#pragma once
#include "select/tuning.h"

namespace convprim {

bool tuning_file_exists(const std::string& path);

// The entries for this card and this version of the library.
Findings read_tuning_file(const std::string& path, const std::string& card);

// Adds the findings to the file, or makes it. Readers see the old file or the new one, and writers take turns.
void write_tuning_file(const std::string& path, const std::string& card, const Findings& findings);

}  // namespace convprim
