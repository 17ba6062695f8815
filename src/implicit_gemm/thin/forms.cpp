#include "implicit_gemm/thin/forms.h"

#include <algorithm>

#include "implicit_gemm/thin/patch.h"

namespace convprim::thin {
namespace {

int reduction_units(const View& view) { return view.jumps() * view.point_units(); }

void add_bundles(View view, int most_outputs, std::vector<View>& forms) {
  // Under a unit of inputs, or a tile of outputs, a larger bundle does the same work with fewer instructions.
  const auto is_full = [](const View& form) {
    return form.bundle_inputs() >= form.unit_elements() && form.bundle_outputs() >= 8;
  };
  View last = view;
  for (view.merged = 1; view.merged <= view.groups && (view.merged == 1 || view.bundle_outputs() <= most_outputs);
       ++view.merged) {
    if (view.groups % view.merged != 0) continue;
    last = view;
    if (is_full(view) && forms.size() < 3) forms.push_back(view);
  }
  if (forms.empty()) forms.push_back(last);
}

// From a folded point's first element to its last. A window larger than the image reaches past the tensor's span.
int64_t fold_span(const View& view) {
  int64_t span = int64_t(view.group_inputs - 1) * view.input.channel;
  for (const int axis : {kHeight, kWidth})
    span += int64_t(view.axes[axis].fold - 1) * view.axes[axis].spacing * view.input.pixel[axis];
  return span;
}

// Keeps the folds that no other beats both in the length of the reduction and in the units loaded for a row.
void add_folds(View view, std::vector<View>& forms) {
  Window &width = view.axes[kWidth], &height = view.axes[kHeight];
  const auto loaded = [](const View& form) {
    const auto points = [](const Window& window) { return window.points(16); };
    return form.point_units() * points(form.axes[kWidth]) * points(form.axes[kHeight]);
  };
  const auto beats = [&](const View& a, const View& b) {
    return reduction_units(a) <= reduction_units(b) && loaded(a) <= loaded(b);
  };
  forms.push_back(view);
  for (const int lines : {1, 2, 3, 4}) {
    if (lines > height.size) break;
    height.set_fold(lines);
    for (const int columns : {1, 2, 4, 8, width.step, width.size}) {
      if (columns > std::min(width.size, kMaxFoldWidth) || lines * columns * view.group_inputs > kMaxFoldElements)
        continue;
      width.set_fold(columns);
      if (fold_span(view) > INT32_MAX) continue;
      if (std::any_of(forms.begin(), forms.end(), [&](const View& other) { return beats(other, view); })) continue;
      forms.erase(std::remove_if(forms.begin(), forms.end(), [&](const View& other) { return beats(view, other); }),
                  forms.end());
      forms.push_back(view);
    }
  }
}

}  // namespace

std::vector<View> reduction_forms(const View& view, int most_outputs) {
  std::vector<View> forms;
  if (view.groups == 1 && view.group_inputs < 2 * view.unit_elements() &&
      view.group_inputs % view.unit_elements() != 0) {
    add_folds(view, forms);
  } else {
    add_bundles(view, most_outputs, forms);
  }
  return forms;
}

}  // namespace convprim::thin
