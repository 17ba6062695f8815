#include "implicit_gemm/ampere/model.h"

namespace convprim::ampere {

double microseconds(const Request& request, const Shape& shape, const Division& division, const KernelFacts& kernel) {
  const DeviceFacts& device = request.device;
  const int size = element_bytes(request.problem.type());
  const auto steps =
      double(ceil_div(ceil_div(shape.depth, division.cluster * division.splits) * size, kernel.step_bytes));
  const double multiply = double(division.rows) * division.columns * kernel.step_bytes * kernel.products / 1900;
  const double copy =
      kernel.step_bytes *
      (double(division.rows) / shape.access.data.bytes + double(division.columns) / shape.access.filter.bytes) / 3;
  const auto queued =
      double(ceil_div(shape.tiles(division) * division.cluster * division.splits, device.multiprocessors));
  return shape.launches * kLaunchMicroseconds +
         std::hypot(queued * (steps * (multiply + copy) + 2500) / device.cycles_per_us,
                    request.problem.bytes() / device.bytes_per_us);
}

}  // namespace convprim::ampere
