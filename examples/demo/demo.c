/* Convolves AlexNet's second layer through each of the four backends, on the GPU or else on the host, and asks the
 * library which one it would choose. */
#define _POSIX_C_SOURCE 199309L /* for clock_gettime */

#include <convprim.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* C channels of SIZE x SIZE pixels go to K channels of the same size. */
enum { C = 96, K = 256, GROUPS = 2, SIZE = 27, TAPS = 5, PAD = 2 };
enum { GPU_BATCH = 128, HOST_BATCH = 2, RUNS = 5, SAMPLES = 1000 };
static const double kAllowedError = 5e-6; /* what the API promises for float */
static const char *const kAlgorithmNames[] = {"auto", "direct", "im2col", "implicit_gemm", "fft"};

typedef struct {
  convprimTensorDescriptor_t descriptor;
  size_t bytes;
  float *host;
  void *device;
} Tensor;

static void check(convprimStatus_t status) {
  if (status == CONVPRIM_STATUS_SUCCESS) return;
  fprintf(stderr, "%s: %s\n", convprimGetErrorString(status), convprimGetLastErrorMessage());
  exit(EXIT_FAILURE);
}

static Tensor random_tensor(convprimHandle_t handle, int n, int c, int size) {
  Tensor tensor = {0};
  check(convprimCreateTensorDescriptor(&tensor.descriptor));
  check(convprimSetTensor4dDescriptor(tensor.descriptor, CONVPRIM_LAYOUT_NCHW, CONVPRIM_DATA_FLOAT, n, c, size, size));
  check(convprimGetTensorSizeInBytes(tensor.descriptor, &tensor.bytes));
  tensor.host = malloc(tensor.bytes);
  if (tensor.host == NULL) {
    perror("malloc");
    exit(EXIT_FAILURE);
  }
  for (size_t i = 0; i < tensor.bytes / sizeof(float); ++i) tensor.host[i] = (float)(2.0 * rand() / RAND_MAX - 1);
  check(convprimMalloc(handle, &tensor.device, tensor.bytes));
  check(convprimMemcpy(handle, tensor.device, tensor.host, tensor.bytes));
  return tensor;
}

static void free_tensor(convprimHandle_t handle, const Tensor *tensor) {
  check(convprimFree(handle, tensor->device));
  check(convprimDestroyTensorDescriptor(tensor->descriptor));
  free(tensor->host);
}

/* Element `index` of y, by the definition. */
static double expected(const float *x, const float *w, int index) {
  const int q = index % SIZE, p = index / SIZE % SIZE, k = index / (SIZE * SIZE) % K, n = index / (SIZE * SIZE * K);
  const int first_channel = k / (K / GROUPS) * (C / GROUPS);
  double sum = 0;
  for (int c = 0; c < C / GROUPS; ++c)
    for (int r = 0; r < TAPS; ++r)
      for (int s = 0; s < TAPS; ++s) {
        const int row = p + r - PAD, column = q + s - PAD;
        if (row < 0 || row >= SIZE || column < 0 || column >= SIZE) continue;
        sum += (double)x[((n * C + first_channel + c) * SIZE + row) * SIZE + column] *
               w[((k * (C / GROUPS) + c) * TAPS + r) * TAPS + s];
      }
  return sum;
}

static double relative_error(const Tensor *x, const Tensor *w, const Tensor *y) {
  double difference = 0, size = 0;
  for (int sample = 0; sample < SAMPLES; ++sample) {
    const int index = rand() % (int)(y->bytes / sizeof(float));
    const double value = expected(x->host, w->host, index);
    difference += pow(y->host[index] - value, 2);
    size += pow(value, 2);
  }
  return sqrt(difference / size);
}

static double milliseconds(convprimHandle_t handle) {
  struct timespec now;
  check(convprimSynchronize(handle));
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e3 * (double)now.tv_sec + 1e-6 * (double)now.tv_nsec;
}

/* Prints a line of the table, and returns whether the result was wrong. */
static int try_algorithm(convprimHandle_t handle, const Tensor *x, const Tensor *w,
                         convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm, Tensor *y) {
  size_t bytes = 0;
  void *workspace = NULL;
  check(convprimGetConvolutionWorkspaceSize(handle, CONVPRIM_PASS_FORWARD, x->descriptor, w->descriptor, conv,
                                            y->descriptor, algorithm, &bytes));
  check(convprimMalloc(handle, &workspace, bytes));
  for (size_t i = 0; i < y->bytes / sizeof(float); ++i) y->host[i] = NAN; /* so that no earlier result can pass */
  check(convprimMemcpy(handle, y->device, y->host, y->bytes));

  double start = 0;
  for (int run = 0; run <= RUNS; ++run) {
    if (run == 1) start = milliseconds(handle); /* the first run plans and loads code */
    check(convprimConvolutionForward(handle, 1, x->descriptor, x->device, w->descriptor, w->device, conv, algorithm,
                                     workspace, bytes, 0, y->descriptor, y->device));
  }
  const double time = (milliseconds(handle) - start) / RUNS;

  check(convprimMemcpy(handle, y->host, y->device, y->bytes));
  check(convprimFree(handle, workspace));
  const double error = relative_error(x, w, y);
  const int wrong = !(error < kAllowedError);
  printf("%-14s %10.3f %15.1f %10.1e%s\n", kAlgorithmNames[algorithm], time, (double)bytes / (1 << 20), error,
         wrong ? "  WRONG" : "");
  return wrong;
}

int main(void) {
  convprimHandle_t handle = NULL;
  int device = 0;
  check(convprimCreate(&handle, CONVPRIM_DEVICE_AUTO));
  check(convprimGetDevice(handle, &device));
  const int batch = device == CONVPRIM_DEVICE_HOST ? HOST_BATCH : GPU_BATCH;

  Tensor x = random_tensor(handle, batch, C, SIZE), w = random_tensor(handle, K, C / GROUPS, TAPS);
  Tensor y = random_tensor(handle, batch, K, SIZE);
  convprimConvolutionDescriptor_t conv = NULL;
  check(convprimCreateConvolutionDescriptor(&conv));
  check(convprimSetConvolution2dDescriptor(conv, PAD, PAD, 1, 1, 1, 1, GROUPS));

  printf("AlexNet's second layer on the %s: input %dx%dx%dx%d, filter %dx%dx%dx%d, %d groups, float\n\n",
         device == CONVPRIM_DEVICE_HOST ? "host" : "GPU", batch, C, SIZE, SIZE, K, C / GROUPS, TAPS, TAPS, GROUPS);
  printf("%-14s %10s %15s %10s\n", "backend", "time (ms)", "workspace (MB)", "error");
  int wrong = 0;
  for (int algorithm = CONVPRIM_ALGO_DIRECT; algorithm <= CONVPRIM_ALGO_FFT; ++algorithm)
    wrong += try_algorithm(handle, &x, &w, conv, (convprimAlgorithm_t)algorithm, &y);

  convprimAlgorithm_t best = CONVPRIM_ALGO_AUTO;
  check(convprimGetConvolutionAlgorithm(handle, CONVPRIM_PASS_FORWARD, x.descriptor, w.descriptor, conv, y.descriptor,
                                        SIZE_MAX, &best));
  printf("\nThe query, which times nothing, chooses %s.\n", kAlgorithmNames[best]);

  check(convprimDestroyConvolutionDescriptor(conv));
  free_tensor(handle, &x);
  free_tensor(handle, &w);
  free_tensor(handle, &y);
  check(convprimDestroy(handle));
  return wrong == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
