/* The least program that proves a package: one convolution on the host. */
#include <convprim.h>
#include <stdio.h>

int main(void) {
  const float x[] = {1, 2, 3}, w[] = {10, 1};
  float y[2] = {0};
  convprimHandle_t handle = NULL;
  convprimTensorDescriptor_t x_desc = NULL, w_desc = NULL, y_desc = NULL;
  convprimConvolutionDescriptor_t conv = NULL;
  if (convprimCreate(&handle, CONVPRIM_DEVICE_HOST) || convprimCreateTensorDescriptor(&x_desc) ||
      convprimCreateTensorDescriptor(&w_desc) || convprimCreateTensorDescriptor(&y_desc) ||
      convprimCreateConvolutionDescriptor(&conv) ||
      convprimSetTensor4dDescriptor(x_desc, CONVPRIM_LAYOUT_NCHW, CONVPRIM_DATA_FLOAT, 1, 1, 1, 3) ||
      convprimSetTensor4dDescriptor(w_desc, CONVPRIM_LAYOUT_NCHW, CONVPRIM_DATA_FLOAT, 1, 1, 1, 2) ||
      convprimSetTensor4dDescriptor(y_desc, CONVPRIM_LAYOUT_NCHW, CONVPRIM_DATA_FLOAT, 1, 1, 1, 2) ||
      convprimSetConvolution2dDescriptor(conv, 0, 0, 1, 1, 1, 1, 1) ||
      convprimConvolutionForward(handle, 1, x_desc, x, w_desc, w, conv, CONVPRIM_ALGO_DIRECT, NULL, 0, 0, y_desc, y)) {
    fprintf(stderr, "%s\n", convprimGetLastErrorMessage());
    return 1;
  }
  printf("convprim %d gives %g %g\n", convprimGetVersion(), y[0], y[1]);
  return y[0] == 12 && y[1] == 23 && convprimGetVersion() == CONVPRIM_VERSION ? 0 : 1;
}
