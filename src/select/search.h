// The timed search.
#pragma once
#include "select/candidates.h"

namespace convprim {

// Times the query's likely candidates, the best estimates first, until `seconds` have passed, and has the handle learn
// each algorithm's winner.
void search(Context& context, const Query& query, double seconds);

// Microseconds for one call, which it makes several times.
double measure(Context& context, const std::function<void()>& call);

}  // namespace convprim
