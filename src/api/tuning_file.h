// The tuning file, whose format is in docs/tuning.md. Failures throw an Error that names the file and the cause.
#pragma once
#include "select/tuning.h"

namespace convprim {

// The entries for this card, whichever version of the library wrote them.
Findings read_tuning_file(const std::string& path, const std::string& card);

// The key of the problem that a text describes, read as the command reads its arguments. Throws std::runtime_error.
std::string tuning_key_of(const std::string& text);

// Takes the findings in the file that CONVPRIM_TUNING names, which is read once per process and card.
void adopt_environment_tuning(Context& context);

// Adds the findings to the file, or makes it. Readers see the old file or the new one, and writers take turns.
void write_tuning_file(const std::string& path, const std::string& card, const Findings& findings);

}  // namespace convprim
