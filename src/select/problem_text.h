// A problem in words, for the log and the tuning file. Together the two parts tell any two problems apart.
#pragma once
#include <string>

#include "core/problem.h"

namespace convprim {

// As `convprim query` takes it: "--input 8x3x32x32 --filter 16x3x3x3 --pad 1x1 --type f32 --layout nchw ...".
std::string problem_arguments(const Problem& problem);

// What those arguments cannot say, each item after a comma: ", w strides 27x1x9x3". Mostly empty.
std::string problem_oddities(const Problem& problem);

}  // namespace convprim
