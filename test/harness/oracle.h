// What each operation means, as plain loops in double precision that share no code with the library.
#pragma once
#include "harness/case.h"

namespace test::oracle {

// These three read only the case's geometry.
Values forward(const Case& c, const Values& x, const Values& w);
Values backward_data(const Case& c, const Values& w, const Values& dy);
Values backward_filter(const Case& c, const Values& x, const Values& dy);

// alpha * result + beta * prior, where beta = 0 leaves `prior` unread.
Values blend(double alpha, Values result, double beta, const Values& prior);
Values add_bias(Values y, const Values& bias);
Values bias_backward(const Values& dy);

Values activation_forward(const Activation& activation, Values x);
Values activation_backward(const Activation& activation, Values dy, const Values& x);

// `winners` gets the winning tap of each max window, or -1.
Values pooling_forward(const Pool& pool, const Values& x, std::vector<int32_t>* winners = nullptr);
Values pooling_backward(const Pool& pool, const Values& dy, const Values& x);

}  // namespace test::oracle
