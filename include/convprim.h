/* convprim: convolution, norms, pooling and activations on NVIDIA GPUs and on the host.
 *
 * C99, with no CUDA include. docs/api.md states what every call promises. Functions return a status, and after a
 * failure convprimGetLastErrorMessage() names the cause. */
#ifndef CONVPRIM_H
#define CONVPRIM_H

#include <stddef.h>
#include <stdint.h>

#define CONVPRIM_VERSION_MAJOR 0
#define CONVPRIM_VERSION_MINOR 1
#define CONVPRIM_VERSION_PATCH 0
#define CONVPRIM_VERSION (CONVPRIM_VERSION_MAJOR * 10000 + CONVPRIM_VERSION_MINOR * 100 + CONVPRIM_VERSION_PATCH)

#define CONVPRIM_DEVICE_HOST (-1)
#define CONVPRIM_DEVICE_AUTO (-2) /* the current GPU, else the host */
#define CONVPRIM_MAX_SPATIAL_RANK 3
#define CONVPRIM_MAX_RANK 5

#ifdef __cplusplus
extern "C" {
#endif
#ifdef __GNUC__
#pragma GCC visibility push(default)
#endif

/* ---- Types. Each enum's last value fixes its size and is no valid argument. ---- */

typedef struct convprimHandle *convprimHandle_t;
typedef struct convprimTensorDescriptor *convprimTensorDescriptor_t;
typedef struct convprimConvolutionDescriptor *convprimConvolutionDescriptor_t;
typedef struct convprimPoolingDescriptor *convprimPoolingDescriptor_t;
typedef struct convprimActivationDescriptor *convprimActivationDescriptor_t;
typedef struct convprimNormDescriptor *convprimNormDescriptor_t;
typedef struct convprimFusionDescriptor *convprimFusionDescriptor_t;
typedef struct convprimPlan *convprimPlan_t;

/* `line` has no newline, and lasts until the callback returns. */
typedef void (*convprimLogCallback_t)(const char *line, void *user);

typedef enum {
  CONVPRIM_STATUS_SUCCESS = 0,
  CONVPRIM_STATUS_BAD_PARAM = 1,     /* the caller's mistake */
  CONVPRIM_STATUS_NOT_SUPPORTED = 2, /* a valid request that the library cannot serve */
  CONVPRIM_STATUS_WORKSPACE_TOO_SMALL = 3,
  CONVPRIM_STATUS_ALLOC_FAILED = 4,
  CONVPRIM_STATUS_NO_DEVICE = 5,
  CONVPRIM_STATUS_EXECUTION_FAILED = 6,
  CONVPRIM_STATUS_INTERNAL_ERROR = 7,
  CONVPRIM_STATUS_MAX_ENUM = 0x7fffffff
} convprimStatus_t;

typedef enum {
  CONVPRIM_DATA_FLOAT = 0,
  CONVPRIM_DATA_DOUBLE = 1,
  CONVPRIM_DATA_HALF = 2,
  CONVPRIM_DATA_BFLOAT16 = 3,
  CONVPRIM_DATA_INT8 = 4, /* docs/quantization.md says which calls take this type and the three below */
  CONVPRIM_DATA_UINT8 = 5,
  CONVPRIM_DATA_FP8_E4M3 = 6,
  CONVPRIM_DATA_INT32 = 7,
  CONVPRIM_DATA_MAX_ENUM = 0x7fffffff
} convprimDataType_t;

typedef enum {
  CONVPRIM_LAYOUT_NCHW = 0, /* channels first, at any rank */
  CONVPRIM_LAYOUT_NHWC = 1, /* channels last, at any rank */
  CONVPRIM_LAYOUT_MAX_ENUM = 0x7fffffff
} convprimLayout_t;

typedef enum {
  CONVPRIM_ALGO_AUTO = 0, /* the fastest kernel that fits the workspace */
  CONVPRIM_ALGO_DIRECT = 1,
  CONVPRIM_ALGO_IM2COL = 2,
  CONVPRIM_ALGO_IMPLICIT_GEMM = 3,
  CONVPRIM_ALGO_FFT = 4,
  CONVPRIM_ALGO_MAX_ENUM = 0x7fffffff
} convprimAlgorithm_t;

typedef enum {
  CONVPRIM_PASS_FORWARD = 0,
  CONVPRIM_PASS_BACKWARD_DATA = 1,
  CONVPRIM_PASS_BACKWARD_FILTER = 2,
  CONVPRIM_PASS_MAX_ENUM = 0x7fffffff
} convprimPass_t;

typedef enum {
  CONVPRIM_MATH_DEFAULT = 0, /* float accuracy, by any means */
  CONVPRIM_MATH_TF32 = 1,    /* also allows ten-bit products of floats */
  CONVPRIM_MATH_STRICT = 2,  /* IEEE multiply-adds alone: no tensor cores, no FFT */
  CONVPRIM_MATH_MAX_ENUM = 0x7fffffff
} convprimMath_t;

typedef enum {
  CONVPRIM_MODE_CROSS_CORRELATION = 0, /* what neural networks call convolution */
  CONVPRIM_MODE_CONVOLUTION = 1,       /* the filter is flipped along each spatial axis */
  CONVPRIM_MODE_MAX_ENUM = 0x7fffffff
} convprimConvolutionMode_t;

typedef enum {
  CONVPRIM_POOLING_MAX = 0,
  CONVPRIM_POOLING_AVERAGE_INCLUDE_PADDING = 1,
  CONVPRIM_POOLING_AVERAGE_EXCLUDE_PADDING = 2,
  CONVPRIM_POOLING_MAX_ENUM = 0x7fffffff
} convprimPoolingMode_t;

typedef enum {
  CONVPRIM_ACTIVATION_IDENTITY = 0,
  CONVPRIM_ACTIVATION_RELU = 1,
  CONVPRIM_ACTIVATION_LEAKY_RELU = 2,   /* parameter: the slope below 0 */
  CONVPRIM_ACTIVATION_CLIPPED_RELU = 3, /* parameter: the ceiling, at least 0 */
  CONVPRIM_ACTIVATION_SIGMOID = 4,
  CONVPRIM_ACTIVATION_TANH = 5,
  CONVPRIM_ACTIVATION_ELU = 6, /* parameter: the scale of exp(x) - 1 below 0 */
  CONVPRIM_ACTIVATION_SILU = 7,
  CONVPRIM_ACTIVATION_GELU = 8, /* the exact form, with erf */
  CONVPRIM_ACTIVATION_GELU_TANH = 9,
  CONVPRIM_ACTIVATION_HARDSIGMOID = 10,
  CONVPRIM_ACTIVATION_HARDSWISH = 11,
  CONVPRIM_ACTIVATION_MISH = 12,
  CONVPRIM_ACTIVATION_MAX_ENUM = 0x7fffffff
} convprimActivationMode_t;

typedef enum {
  CONVPRIM_FILTER_AS_GIVEN = 0, /* each run reads w */
  CONVPRIM_FILTER_PREPARED = 1, /* each run reads what convprimPrepareFilter made of w */
  CONVPRIM_FILTER_MAX_ENUM = 0x7fffffff
} convprimFilterForm_t;

/* Each mode names the sets of values that share a mean and a variance, and so the shape of those two arrays. */
typedef enum {
  CONVPRIM_NORM_BATCH = 0,    /* [C] */
  CONVPRIM_NORM_GROUP = 1,    /* [N][groups] */
  CONVPRIM_NORM_INSTANCE = 2, /* [N][C] */
  CONVPRIM_NORM_LAYER = 3,    /* [N][pixels]: over the channels of a pixel */
  CONVPRIM_NORM_RMS = 4,      /* as LAYER, but the mean is taken to be 0 */
  CONVPRIM_NORM_MAX_ENUM = 0x7fffffff
} convprimNormMode_t;

typedef enum {
  CONVPRIM_PADDING_ZEROS = 0,
  CONVPRIM_PADDING_REFLECT = 1,   /* c b | a b c d | c b */
  CONVPRIM_PADDING_REPLICATE = 2, /* a a | a b c d | d d */
  CONVPRIM_PADDING_CIRCULAR = 3,  /* c d | a b c d | a b */
  CONVPRIM_PADDING_SYMMETRIC = 4, /* b a | a b c d | d c */
  CONVPRIM_PADDING_MAX_ENUM = 0x7fffffff
} convprimPaddingMode_t;

typedef enum {
  CONVPRIM_RESIDUAL_BEFORE_ACTIVATION = 0,
  CONVPRIM_RESIDUAL_AFTER_ACTIVATION = 1,
  CONVPRIM_RESIDUAL_MAX_ENUM = 0x7fffffff
} convprimResidualOrder_t;

/* What a norm reads beside its tensors. All four are packed arrays. */
typedef struct {
  const void *weight, *bias;   /* [C], of the norm's parameter type; null for ones, and for zeros */
  const void *mean, *variance; /* the statistics: float, or double for double data. The variance is biased. */
} convprimNormParameters_t;

/* What a norm's backward pass writes beside dx. Each is [C] of the norm's parameter type, or null if it is not wanted.
 */
typedef struct {
  void *weight, *bias;
  void *inputSum; /* dx summed over all but the channels: the gradient of a bias that was added before the norm */
} convprimNormGradients_t;

/* One tensor of convprimTransformTensors. */
typedef struct {
  convprimTensorDescriptor_t xDesc;
  const void *x;
  convprimTensorDescriptor_t yDesc;
  void *y;
} convprimTransform_t;

/* One batch norm's step of convprimUpdateRunningStatistics. */
typedef struct {
  int64_t channels;
  int64_t count; /* the values that each mean is over, at least 2: the running variance is unbiased */
  double momentum;
  convprimDataType_t type; /* of the running statistics */
  const void *mean, *variance;
  void *runningMean, *runningVariance;
} convprimRunningStatistics_t;

/* One batch norm of convprimFoldBatchNorms. Every array is [channels]. */
typedef struct {
  int64_t channels;
  double epsilon;
  convprimDataType_t type;                     /* of the five inputs */
  const void *weight, *bias, *convolutionBias; /* each may be null */
  const void *runningMean, *runningVariance;   /* null for zeros, and for ones */
  void *scale, *shift;                         /* float, or double for double inputs */
} convprimBatchNormFold_t;

/* The values of a fused call's parts. Start from zeros: a pointer is null where the fusion lacks its part. */
typedef struct {
  double alpha, beta;
  const void *inputScale, *inputShift;
  const void *scale, *z, *bias;
  void *preactivation;
  void *mean, *variance; /* written for convprimSetFusionStatistics */
  const void *saved;     /* read for either gradient */
  const void *normInput; /* these three are for convprimSetFusionNormGradient */
  convprimNormParameters_t norm;
  void *sums;
  void *biasGradient;      /* written for convprimSetFusionBiasGradient */
  float *largestMagnitude; /* written for convprimSetFusionLargestMagnitude */
  const float *filterScales;
  uint64_t reserved[13];
} convprimFusionData_t;

/* One layer of a chain: a forward fused call whose input is the output of the layer before it. Start from zeros. */
typedef struct {
  convprimTensorDescriptor_t wDesc, yDesc;
  convprimConvolutionDescriptor_t conv;
  convprimFusionDescriptor_t fusion; /* with a scale, a bias, a residual, an activation and, if first, an input one */
  const convprimFusionData_t *data;
  const void *w;
  void *y; /* null if only the next layer needs it */
  uint64_t reserved[9];
} convprimChainLayer_t;

/* One line of a ranking. */
typedef struct {
  convprimAlgorithm_t algorithm;
  convprimStatus_t status; /* SUCCESS, NOT_SUPPORTED, or WORKSPACE_TOO_SMALL for the limit given */
  double microseconds;     /* estimated unless `measured`; infinity where not supported */
  size_t workspace;        /* the preferred size within the limit */
  size_t leastWorkspace;
  char kernel[96];  /* "solver/variant"; names may change between versions */
  char reason[160]; /* why the status is not SUCCESS */
  int measured;     /* whether a timed search gave the time */
  uint64_t reserved[15];
} convprimAlgorithmResult_t;

/* What the cost model knows of a device. Rates are peaks per second; the host has a name and zeros. */
typedef struct {
  char name[128];
  int computeCapability; /* 10 * major + minor */
  int multiprocessors;
  size_t sharedMemoryBytes; /* the most that a block can have */
  size_t l2CacheBytes;
  double memoryBytesPerSecond; /* what a large copy reads and writes */
  double floatFlops, doubleFlops;
  double tensorFlops; /* 16-bit operands and float sums; TF32 has half of it */
  uint64_t reserved[16];
} convprimDeviceProperties_t;

/* ---- The library ---- */

int convprimGetVersion(void); /* in the form of CONVPRIM_VERSION */
const char *convprimGetErrorString(convprimStatus_t status);
const char *convprimGetLastErrorMessage(void); /* this thread's last failure, as a sentence */
/* Sends the whole process's log to `callback`, one thread at a time. Null restores what CONVPRIM_LOG asks for. */
convprimStatus_t convprimSetLogCallback(convprimLogCallback_t callback, void *user);
/* Adds "# convprim: " and one line of the caller's to the log, if there is one. */
convprimStatus_t convprimLogRemark(const char *remark);

/* ---- Handles. A handle serves one thread at a time. ---- */

/* device: a CUDA ordinal, CONVPRIM_DEVICE_HOST or CONVPRIM_DEVICE_AUTO. */
convprimStatus_t convprimCreate(convprimHandle_t *handle, int device);
/* A handle that answers queries with no GPU present, and runs nothing. The card is "h100", "h200", "a100", "rtx4090",
 * "t4", "b200" or "rtx5090". */
convprimStatus_t convprimCreateForCard(convprimHandle_t *handle, const char *card);
convprimStatus_t convprimDestroy(convprimHandle_t handle);
convprimStatus_t convprimGetDevice(convprimHandle_t handle, int *device);
convprimStatus_t convprimGetDeviceProperties(convprimHandle_t handle, convprimDeviceProperties_t *properties);
convprimStatus_t convprimSetStream(convprimHandle_t handle, void *cudaStream);
convprimStatus_t convprimGetStream(convprimHandle_t handle, void **cudaStream);
/* How many threads the host device uses; 0 restores OpenMP's default. Results do not depend on it. */
convprimStatus_t convprimSetHostThreads(convprimHandle_t handle, int threads);
convprimStatus_t convprimGetHostThreads(convprimHandle_t handle, int *threads);
/* Runs the calling thread's host calls, on any handle, on the program's own threads. Null restores the library's.
 * parallelFor must call run(begin, end, work) on ranges that cover [0, count) once, and return when all are done. */
typedef void (*convprimParallelFor_t)(void *pool, int64_t count, void (*run)(int64_t begin, int64_t end, void *work),
                                      void *work);
convprimStatus_t convprimSetHostThreadPool(convprimParallelFor_t parallelFor, void *pool);

/* Conveniences, so that one program runs on either device. Any memory of that device will do for a tensor. */
convprimStatus_t convprimMalloc(convprimHandle_t handle, void **pointer, size_t bytes);
convprimStatus_t convprimFree(convprimHandle_t handle, void *pointer);
/* Copies in any direction, in stream order, and waits. */
convprimStatus_t convprimMemcpy(convprimHandle_t handle, void *to, const void *from, size_t bytes);
convprimStatus_t convprimSynchronize(convprimHandle_t handle);

/* ---- Tensors. dims are N, C, then 1 to 3 spatial axes (filters: K, C / groups, then the same). ---- */

convprimStatus_t convprimCreateTensorDescriptor(convprimTensorDescriptor_t *tensor);
convprimStatus_t convprimDestroyTensorDescriptor(convprimTensorDescriptor_t tensor);
/* Strides count elements. */
convprimStatus_t convprimSetTensorDescriptor(convprimTensorDescriptor_t tensor, convprimDataType_t type, int rank,
                                             const int64_t *dims, const int64_t *strides);
convprimStatus_t convprimSetPackedTensorDescriptor(convprimTensorDescriptor_t tensor, convprimLayout_t layout,
                                                   convprimDataType_t type, int rank, const int64_t *dims);
convprimStatus_t convprimSetTensor4dDescriptor(convprimTensorDescriptor_t tensor, convprimLayout_t layout,
                                               convprimDataType_t type, int64_t n, int64_t c, int64_t h, int64_t w);
/* An element q of an 8-bit tensor stands for scale * (q - zeroPoint). Setting the descriptor restores 1 and 0. */
convprimStatus_t convprimSetTensorQuantization(convprimTensorDescriptor_t tensor, double scale, int zeroPoint);
/* In every descriptor's getter any output may be null, and an array needs room for the rank. */
convprimStatus_t convprimGetTensorQuantization(convprimTensorDescriptor_t tensor, double *scale, int *zeroPoint);
convprimStatus_t convprimGetTensorDescriptor(convprimTensorDescriptor_t tensor, convprimDataType_t *type, int *rank,
                                             int64_t *dims, int64_t *strides);
/* From the first element to the end of the last: what to allocate. */
convprimStatus_t convprimGetTensorSizeInBytes(convprimTensorDescriptor_t tensor, size_t *bytes);

/* y = alpha * x + beta * y, between any two layouts and types of equal dims. */
convprimStatus_t convprimTransformTensor(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                         const void *x, double beta, convprimTensorDescriptor_t yDesc, void *y);
/* y = x for many small tensors, such as a network's filters, in few launches and in any order. */
convprimStatus_t convprimTransformTensors(convprimHandle_t handle, int count, const convprimTransform_t *transforms);
/* y = alpha * bias + beta * y. A bias has y's rank and channels, and size 1 on every other axis. */
convprimStatus_t convprimAddBias(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t biasDesc,
                                 const void *bias, double beta, convprimTensorDescriptor_t yDesc, void *y);
/* dbias = alpha * (dy summed over all axes but the channels) + beta * dbias */
convprimStatus_t convprimBiasBackward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t dyDesc,
                                      const void *dy, double beta, convprimTensorDescriptor_t dbiasDesc, void *dbias);

/* ---- Convolution ---- */

convprimStatus_t convprimCreateConvolutionDescriptor(convprimConvolutionDescriptor_t *conv);
convprimStatus_t convprimDestroyConvolutionDescriptor(convprimConvolutionDescriptor_t conv);
/* The two geometry setters leave the math, the mode and the kernel as they were. */
convprimStatus_t convprimSetConvolutionDescriptor(convprimConvolutionDescriptor_t conv, int spatialRank,
                                                  const int64_t *padBefore, const int64_t *padAfter,
                                                  const int64_t *stride, const int64_t *dilation, int64_t groups);
convprimStatus_t convprimSetConvolution2dDescriptor(convprimConvolutionDescriptor_t conv, int64_t padH, int64_t padW,
                                                    int64_t strideH, int64_t strideW, int64_t dilationH,
                                                    int64_t dilationW, int64_t groups);
convprimStatus_t convprimSetConvolutionMath(convprimConvolutionDescriptor_t conv, convprimMath_t math);
convprimStatus_t convprimSetConvolutionMode(convprimConvolutionDescriptor_t conv, convprimConvolutionMode_t mode);
/* For tests and benchmarks: allows only one kernel of convprimListConvolutionKernels, or one solver (the part of the
 * name before the slash). Null or "" allows all again. */
convprimStatus_t convprimSetConvolutionKernel(convprimConvolutionDescriptor_t conv, const char *kernel);
convprimStatus_t convprimGetConvolutionDescriptor(convprimConvolutionDescriptor_t conv, int *spatialRank,
                                                  int64_t *padBefore, int64_t *padAfter, int64_t *stride,
                                                  int64_t *dilation, int64_t *groups);
convprimStatus_t convprimGetConvolutionMath(convprimConvolutionDescriptor_t conv, convprimMath_t *math);
convprimStatus_t convprimGetConvolutionMode(convprimConvolutionDescriptor_t conv, convprimConvolutionMode_t *mode);

/* The dims of y, as many as x has. */
convprimStatus_t convprimGetConvolutionOutputDims(convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                  convprimConvolutionDescriptor_t conv, int64_t *dims);
/* The dims of dx, for backward-data as a transposed convolution of dy. outputPadding is null, or per spatial axis a
 * number below the stride that is added to the least size. */
convprimStatus_t convprimGetConvolutionInputDims(convprimTensorDescriptor_t dyDesc, convprimTensorDescriptor_t wDesc,
                                                 convprimConvolutionDescriptor_t conv, const int64_t *outputPadding,
                                                 int64_t *dims);

/* In every query x, w and y also stand for their gradients. No query times anything. */
convprimStatus_t convprimGetConvolutionWorkspaceSize(convprimHandle_t handle, convprimPass_t pass,
                                                     convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                     convprimConvolutionDescriptor_t conv,
                                                     convprimTensorDescriptor_t yDesc, convprimAlgorithm_t algorithm,
                                                     size_t *bytes);
convprimStatus_t convprimGetConvolutionAlgorithm(convprimHandle_t handle, convprimPass_t pass,
                                                 convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                 convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t yDesc,
                                                 size_t workspaceLimit, convprimAlgorithm_t *best);
/* One result per algorithm, the fastest first and the refused last. *count is how many there are, and the first
 * `capacity` of them are written. */
convprimStatus_t convprimRankConvolutionAlgorithms(convprimHandle_t handle, convprimPass_t pass,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                   convprimConvolutionDescriptor_t conv,
                                                   convprimTensorDescriptor_t yDesc, size_t workspaceLimit,
                                                   int capacity, int *count, convprimAlgorithmResult_t *results);
/* The same, with one result per candidate kernel and one per solver that refuses. */
convprimStatus_t convprimListConvolutionKernels(convprimHandle_t handle, convprimPass_t pass,
                                                convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                convprimConvolutionDescriptor_t conv, convprimTensorDescriptor_t yDesc,
                                                size_t workspaceLimit, int capacity, int *count,
                                                convprimAlgorithmResult_t *results);

/* out = alpha * result + beta * out. With beta = 0 the output is never read. */
convprimStatus_t convprimConvolutionForward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                            const void *x, convprimTensorDescriptor_t wDesc, const void *w,
                                            convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                            void *workspace, size_t bytes, double beta,
                                            convprimTensorDescriptor_t yDesc, void *y);
convprimStatus_t convprimConvolutionBackwardData(convprimHandle_t handle, double alpha,
                                                 convprimTensorDescriptor_t wDesc, const void *w,
                                                 convprimTensorDescriptor_t dyDesc, const void *dy,
                                                 convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                 void *workspace, size_t bytes, double beta,
                                                 convprimTensorDescriptor_t dxDesc, void *dx);
convprimStatus_t convprimConvolutionBackwardFilter(convprimHandle_t handle, double alpha,
                                                   convprimTensorDescriptor_t xDesc, const void *x,
                                                   convprimTensorDescriptor_t dyDesc, const void *dy,
                                                   convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                   void *workspace, size_t bytes, double beta,
                                                   convprimTensorDescriptor_t dwDesc, void *dw);

/* ---- Activations ---- */

convprimStatus_t convprimCreateActivationDescriptor(convprimActivationDescriptor_t *activation);
convprimStatus_t convprimDestroyActivationDescriptor(convprimActivationDescriptor_t activation);
/* A mode without a parameter ignores it. */
convprimStatus_t convprimSetActivationDescriptor(convprimActivationDescriptor_t activation,
                                                 convprimActivationMode_t mode, double parameter);
convprimStatus_t convprimGetActivationDescriptor(convprimActivationDescriptor_t activation,
                                                 convprimActivationMode_t *mode, double *parameter);
/* y = alpha * f(x) + beta * y. y may be x, with equal strides. */
convprimStatus_t convprimActivationForward(convprimHandle_t handle, convprimActivationDescriptor_t activation,
                                           double alpha, convprimTensorDescriptor_t xDesc, const void *x, double beta,
                                           convprimTensorDescriptor_t yDesc, void *y);
/* dx = alpha * dy * f'(x) + beta * dx. dx may be dy or x, with equal strides. For ReLU and clipped ReLU, and leaky ReLU
 * of a positive slope, the forward output serves as x. */
convprimStatus_t convprimActivationBackward(convprimHandle_t handle, convprimActivationDescriptor_t activation,
                                            double alpha, convprimTensorDescriptor_t dyDesc, const void *dy,
                                            convprimTensorDescriptor_t xDesc, const void *x, double beta,
                                            convprimTensorDescriptor_t dxDesc, void *dx);

/* ---- Pooling ---- */

convprimStatus_t convprimCreatePoolingDescriptor(convprimPoolingDescriptor_t *pool);
convprimStatus_t convprimDestroyPoolingDescriptor(convprimPoolingDescriptor_t pool);
convprimStatus_t convprimSetPoolingDescriptor(convprimPoolingDescriptor_t pool, convprimPoolingMode_t mode,
                                              int spatialRank, const int64_t *window, const int64_t *padBefore,
                                              const int64_t *padAfter, const int64_t *stride, const int64_t *dilation,
                                              int ceilMode);
convprimStatus_t convprimGetPoolingDescriptor(convprimPoolingDescriptor_t pool, convprimPoolingMode_t *mode,
                                              int *spatialRank, int64_t *window, int64_t *padBefore, int64_t *padAfter,
                                              int64_t *stride, int64_t *dilation, int *ceilMode);
convprimStatus_t convprimGetPoolingOutputDims(convprimPoolingDescriptor_t pool, convprimTensorDescriptor_t xDesc,
                                              int64_t *dims);
convprimStatus_t convprimPoolingForward(convprimHandle_t handle, convprimPoolingDescriptor_t pool, double alpha,
                                        convprimTensorDescriptor_t xDesc, const void *x, double beta,
                                        convprimTensorDescriptor_t yDesc, void *y);
/* Average pooling reads no x, which may then be null. */
convprimStatus_t convprimPoolingBackward(convprimHandle_t handle, convprimPoolingDescriptor_t pool, double alpha,
                                         convprimTensorDescriptor_t dyDesc, const void *dy,
                                         convprimTensorDescriptor_t xDesc, const void *x, double beta,
                                         convprimTensorDescriptor_t dxDesc, void *dx);
/* Max pooling that also says which tap won each window, counted with the last axis fastest (-1: the window meets only
 * padding). indices has the dims and strides of y, or of dy. */
convprimStatus_t convprimPoolingForwardWithIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   double alpha, convprimTensorDescriptor_t xDesc, const void *x,
                                                   double beta, convprimTensorDescriptor_t yDesc, void *y,
                                                   int32_t *indices);
convprimStatus_t convprimPoolingBackwardWithIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                    double alpha, convprimTensorDescriptor_t dyDesc, const void *dy,
                                                    const int32_t *indices, double beta,
                                                    convprimTensorDescriptor_t dxDesc, void *dx);
/* Between such indices and those of PyTorch: positions in a channel of x, counted with the last axis fastest. Both have
 * the dims and strides of y. A tap in the padding, or a position that its window does not hold, becomes -1. */
convprimStatus_t convprimPoolingIndicesToPositions(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t yDesc,
                                                   const int32_t *indices, int64_t *positions);
convprimStatus_t convprimPoolingPositionsToIndices(convprimHandle_t handle, convprimPoolingDescriptor_t pool,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t yDesc,
                                                   const int64_t *positions, int32_t *indices);

/* The mean of each image's channels: y has size 1 on every spatial axis. */
convprimStatus_t convprimGlobalAveragePoolingForward(convprimHandle_t handle, double alpha,
                                                     convprimTensorDescriptor_t xDesc, const void *x, double beta,
                                                     convprimTensorDescriptor_t yDesc, void *y);
convprimStatus_t convprimGlobalAveragePoolingBackward(convprimHandle_t handle, double alpha,
                                                      convprimTensorDescriptor_t dyDesc, const void *dy, double beta,
                                                      convprimTensorDescriptor_t dxDesc, void *dx);

/* ---- Nearest upsampling. Each spatial size of y is a whole multiple of x's. ---- */

convprimStatus_t convprimUpsampleForward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t xDesc,
                                         const void *x, double beta, convprimTensorDescriptor_t yDesc, void *y);
convprimStatus_t convprimUpsampleBackward(convprimHandle_t handle, double alpha, convprimTensorDescriptor_t dyDesc,
                                          const void *dy, double beta, convprimTensorDescriptor_t dxDesc, void *dx);

/* ---- Norms: y = activation(weight * (x - mean) / sqrt(variance + epsilon) + bias + z). See docs/norms.md. ----
 *
 * An optional tensor is left out with a null descriptor and a null pointer. */

convprimStatus_t convprimCreateNormDescriptor(convprimNormDescriptor_t *norm);
convprimStatus_t convprimDestroyNormDescriptor(convprimNormDescriptor_t norm);
/* Only GROUP reads `groups`. parameterType is the data's, or float for 16-bit data. activation may be null. */
convprimStatus_t convprimSetNormDescriptor(convprimNormDescriptor_t norm, convprimNormMode_t mode, int64_t groups,
                                           double epsilon, convprimDataType_t parameterType,
                                           convprimActivationDescriptor_t activation);
convprimStatus_t convprimGetNormDescriptor(convprimNormDescriptor_t norm, convprimNormMode_t *mode, int64_t *groups,
                                           double *epsilon, convprimDataType_t *parameterType,
                                           convprimActivationDescriptor_t activation);
/* Changes how `mean` and `variance` are stored, until the descriptor is set again: as the data's 16-bit type if
 * `narrow`, and with 1 / sqrt(variance + epsilon) for the variance if `inverted`. A fusion takes neither. */
convprimStatus_t convprimSetNormStatisticsForm(convprimNormDescriptor_t norm, int narrow, int inverted);
/* What any call below needs for this x. The forward pass of a layer or RMS norm needs none if it writes its statistics.
 */
convprimStatus_t convprimGetNormWorkspaceSize(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                              convprimTensorDescriptor_t xDesc, size_t *bytes);

/* Writes x's statistics, and applies them. */
convprimStatus_t convprimNormForward(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                     convprimTensorDescriptor_t xDesc, const void *x, const void *weight,
                                     const void *bias, convprimTensorDescriptor_t zDesc, const void *z, void *workspace,
                                     size_t bytes, void *mean, void *variance, convprimTensorDescriptor_t yDesc,
                                     void *y);
/* The same for a batch norm, which also does convprimUpdateRunningStatistics, with no further launch. */
convprimStatus_t convprimBatchNormTraining(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                           convprimTensorDescriptor_t xDesc, const void *x, const void *weight,
                                           const void *bias, convprimTensorDescriptor_t zDesc, const void *z,
                                           void *workspace, size_t bytes, void *mean, void *variance, double momentum,
                                           convprimDataType_t runningType, void *runningMean, void *runningVariance,
                                           convprimTensorDescriptor_t yDesc, void *y);
/* The forward call's halves. Between them a caller may combine several GPUs' statistics, or put in running ones. */
convprimStatus_t convprimNormStatistics(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                        convprimTensorDescriptor_t xDesc, const void *x, void *workspace, size_t bytes,
                                        void *mean, void *variance);
convprimStatus_t convprimNormApply(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                   const convprimNormParameters_t *parameters, convprimTensorDescriptor_t xDesc,
                                   const void *x, convprimTensorDescriptor_t zDesc, const void *z,
                                   convprimTensorDescriptor_t yDesc, void *y);

/* dz is dy through the activation's derivative, and dx is x's gradient plus `skip`. saved, skip and dz are optional.
 * A norm with both z and an activation needs `saved`: y if convprimActivationBackward takes the output as x, else z. */
convprimStatus_t convprimNormBackward(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                      const convprimNormParameters_t *parameters, convprimTensorDescriptor_t dyDesc,
                                      const void *dy, convprimTensorDescriptor_t xDesc, const void *x,
                                      convprimTensorDescriptor_t savedDesc, const void *saved,
                                      convprimTensorDescriptor_t skipDesc, const void *skip, void *workspace,
                                      size_t bytes, convprimTensorDescriptor_t dzDesc, void *dz,
                                      convprimTensorDescriptor_t dxDesc, void *dx,
                                      const convprimNormGradients_t *gradients);
/* Its two halves, for BATCH, GROUP and INSTANCE. `sums` has the statistics' type and the shape [2][C] for BATCH, else
 * [2][N][C]: the sums of dz, and then those of dz times the normalised x. */
convprimStatus_t convprimNormBackwardSums(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                          const convprimNormParameters_t *parameters, convprimTensorDescriptor_t dyDesc,
                                          const void *dy, convprimTensorDescriptor_t xDesc, const void *x,
                                          convprimTensorDescriptor_t savedDesc, const void *saved, void *workspace,
                                          size_t bytes, convprimTensorDescriptor_t dzDesc, void *dz, void *sums);
/* Where dz was written, give it as dy, with a norm that has no activation. `count` is the values that each mean is
 * over: 0 for x's own, or infinity for statistics that do not depend on x. */
convprimStatus_t convprimNormBackwardApply(convprimHandle_t handle, convprimNormDescriptor_t norm,
                                           const convprimNormParameters_t *parameters, const void *sums, double count,
                                           convprimTensorDescriptor_t dyDesc, const void *dy,
                                           convprimTensorDescriptor_t xDesc, const void *x,
                                           convprimTensorDescriptor_t skipDesc, const void *skip, void *workspace,
                                           size_t bytes, convprimTensorDescriptor_t dxDesc, void *dx,
                                           const convprimNormGradients_t *gradients);

/* These two take all the batch norms of a network at once, since a launch for each would cost more than its work. */
convprimStatus_t convprimUpdateRunningStatistics(convprimHandle_t handle, int count,
                                                 const convprimRunningStatistics_t *norms);
/* Turns batch norms for inference into the scale and bias of the fused convolutions before them. */
convprimStatus_t convprimFoldBatchNorms(convprimHandle_t handle, int count, const convprimBatchNormFold_t *norms);

/* ---- Fusion. docs/fusion.md says which parts go with which pass. ----
 *
 *   x' = pad(upsample(inputActivation(inputScale * x + inputShift)))
 *   y  = pool(activation(alpha * scale * conv(x', w) + beta * z + bias))
 *
 * A scale, shift or bias has its tensor's rank and channels, one image or all, and size 1 on every spatial axis. */

/* A new descriptor has no parts. Each setter copies the descriptor it is given, and null removes the part. */
convprimStatus_t convprimCreateFusionDescriptor(convprimFusionDescriptor_t *fusion);
convprimStatus_t convprimDestroyFusionDescriptor(convprimFusionDescriptor_t fusion);
convprimStatus_t convprimSetFusionBias(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t biasDesc);
/* z has the dims of the convolution's output, before any pooling. */
convprimStatus_t convprimSetFusionResidual(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t zDesc);
convprimStatus_t convprimSetFusionActivation(convprimFusionDescriptor_t fusion,
                                             convprimActivationDescriptor_t activation);
convprimStatus_t convprimSetFusionPooling(convprimFusionDescriptor_t fusion, convprimPoolingDescriptor_t pool);
convprimStatus_t convprimSetFusionScale(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t scaleDesc);
convprimStatus_t convprimSetFusionResidualOrder(convprimFusionDescriptor_t fusion, convprimResidualOrder_t order);
convprimStatus_t convprimSetFusionInput(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t scaleDesc,
                                        convprimTensorDescriptor_t shiftDesc,
                                        convprimActivationDescriptor_t activation);
convprimStatus_t convprimSetFusionUpsampling(convprimFusionDescriptor_t fusion, int spatialRank,
                                             const int64_t *factors);
/* What fills the padding that the convolution's descriptor gives. */
convprimStatus_t convprimSetFusionPaddingMode(convprimFusionDescriptor_t fusion, convprimPaddingMode_t mode);
/* Also stores the activation's input, which its gradient needs. */
convprimStatus_t convprimSetFusionPreactivation(convprimFusionDescriptor_t fusion,
                                                convprimTensorDescriptor_t preactivationDesc);
/* Also gives what convprimNormStatistics would find in the output. */
convprimStatus_t convprimSetFusionStatistics(convprimFusionDescriptor_t fusion, convprimNormDescriptor_t norm);
/* These two stand in the activation's place. The first does what convprimActivationBackward does with `saved` for x. */
convprimStatus_t convprimSetFusionActivationGradient(convprimFusionDescriptor_t fusion,
                                                     convprimActivationDescriptor_t activation,
                                                     convprimTensorDescriptor_t savedDesc);
/* The second does what convprimNormBackwardSums does with normInput for x, and the output is its dz. */
convprimStatus_t convprimSetFusionNormGradient(convprimFusionDescriptor_t fusion, convprimNormDescriptor_t norm,
                                               convprimTensorDescriptor_t normInputDesc,
                                               convprimTensorDescriptor_t savedDesc);
/* Backward-filter also does what convprimBiasBackward does with its dy, alpha and beta. */
convprimStatus_t convprimSetFusionBiasGradient(convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t dbiasDesc);
/* These two are for 8-bit calls, and a `wanted` of 0 removes the part. With the first, the filter has a further scale
 * for each channel of the output, in a packed array of positive floats. */
convprimStatus_t convprimSetFusionFilterScales(convprimFusionDescriptor_t fusion, int wanted);
/* The second also gives the largest magnitude of the results before they are rounded. */
convprimStatus_t convprimSetFusionLargestMagnitude(convprimFusionDescriptor_t fusion, int wanted);

/* The dims of y in the forward pass, after the fusion's upsampling and pooling. */
convprimStatus_t convprimGetFusedOutputDims(convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                            convprimConvolutionDescriptor_t conv, convprimFusionDescriptor_t fusion,
                                            int64_t *dims);
/* The kernel that convprimFusedConvolution would run within the limit, with its estimate and workspace. */
convprimStatus_t convprimGetFusedKernel(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                        convprimTensorDescriptor_t wDesc, convprimConvolutionDescriptor_t conv,
                                        convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t yDesc,
                                        convprimAlgorithm_t algorithm, size_t workspaceLimit,
                                        convprimAlgorithmResult_t *kernel);
/* As convprimListConvolutionKernels. */
convprimStatus_t convprimListFusedKernels(convprimHandle_t handle, convprimPass_t pass,
                                          convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                          convprimConvolutionDescriptor_t conv, convprimFusionDescriptor_t fusion,
                                          convprimTensorDescriptor_t yDesc, size_t workspaceLimit, int capacity,
                                          int *count, convprimAlgorithmResult_t *results);
/* Any pass with any of its parts. x, w and y also stand for their gradients, and the pass writes one of them. */
convprimStatus_t convprimFusedConvolution(convprimHandle_t handle, convprimPass_t pass,
                                          convprimTensorDescriptor_t xDesc, void *x, convprimTensorDescriptor_t wDesc,
                                          void *w, convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                          void *workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                          const convprimFusionData_t *data, convprimTensorDescriptor_t yDesc, void *y);

/* Runs layers that follow each other, as one kernel where that is faster. A layer's y may be its own z, and may
 * overlap no other operand. */
convprimStatus_t convprimChainedConvolution(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void *x,
                                            int layerCount, const convprimChainLayer_t *layers, void *workspace,
                                            size_t bytes);
/* The ways to run that call, with the one that it takes first. Only the pointers' alignment counts here, and whether
 * each y is null. */
convprimStatus_t convprimListChainKernels(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void *x,
                                          int layerCount, const convprimChainLayer_t *layers, int capacity, int *count,
                                          convprimAlgorithmResult_t *results);

/* The forward pass's size query, and its call where the parts need no values but z and bias. */
convprimStatus_t convprimGetFusedConvolutionWorkspaceSize(convprimHandle_t handle, convprimTensorDescriptor_t xDesc,
                                                          convprimTensorDescriptor_t wDesc,
                                                          convprimConvolutionDescriptor_t conv,
                                                          convprimFusionDescriptor_t fusion,
                                                          convprimTensorDescriptor_t yDesc,
                                                          convprimAlgorithm_t algorithm, size_t *bytes);
/* z and bias are null, and beta is 0, where the fusion lacks that part. Without pooling z may be y. */
convprimStatus_t convprimFusedConvolutionForward(convprimHandle_t handle, double alpha,
                                                 convprimTensorDescriptor_t xDesc, const void *x,
                                                 convprimTensorDescriptor_t wDesc, const void *w,
                                                 convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                                 void *workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                                 double beta, const void *z, const void *bias,
                                                 convprimTensorDescriptor_t yDesc, void *y);

/* ---- Tuning. A handle starts with the file that CONVPRIM_TUNING names. docs/tuning.md has the format. ---- */

/* As convprimRankConvolutionAlgorithms, but it times the likely kernels for about `seconds` at most, on tensors of its
 * own, and waits for them. The handle's later calls, queries and plans then choose by those times. */
convprimStatus_t convprimFindConvolutionAlgorithms(convprimHandle_t handle, convprimPass_t pass,
                                                   convprimTensorDescriptor_t xDesc, convprimTensorDescriptor_t wDesc,
                                                   convprimConvolutionDescriptor_t conv,
                                                   convprimTensorDescriptor_t yDesc, size_t workspaceLimit,
                                                   double seconds, int capacity, int *count,
                                                   convprimAlgorithmResult_t *results);
/* These two take the arguments of a call on a GPU, time its likely kernels that fit the workspace, and wait for them.
 * The handle's later calls and queries with the same descriptors choose the fastest. The outputs get unspecified
 * values, so none may be read by the call. They do nothing on the host, in a capture, or at pointers that are not
 * aligned to 16 bytes. */
convprimStatus_t convprimFindFusedKernel(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                         void *x, convprimTensorDescriptor_t wDesc, void *w,
                                         convprimConvolutionDescriptor_t conv, convprimAlgorithm_t algorithm,
                                         void *workspace, size_t bytes, convprimFusionDescriptor_t fusion,
                                         const convprimFusionData_t *data, convprimTensorDescriptor_t yDesc, void *y);
convprimStatus_t convprimFindChainKernel(convprimHandle_t handle, convprimTensorDescriptor_t xDesc, const void *x,
                                         int layerCount, const convprimChainLayer_t *layers, void *workspace,
                                         size_t bytes);
/* Adds the file's entries for this card and version to the handle. */
convprimStatus_t convprimImportTuning(convprimHandle_t handle, const char *path);
/* Adds the handle's entries to the file, atomically. A file that cannot be imported is left as it is. */
convprimStatus_t convprimExportTuning(convprimHandle_t handle, const char *path);
convprimStatus_t convprimClearTuning(convprimHandle_t handle);

/* ---- Plans: one problem with its kernel fixed. Like a handle, a plan serves one thread at a time. ---- */

/* pass is FORWARD, or BACKWARD_DATA for a transposed convolution. fusion may be null. The plan copies
 * the descriptors, and runs on any handle for the same model of card. */
convprimStatus_t convprimCreatePlan(convprimHandle_t handle, convprimPass_t pass, convprimTensorDescriptor_t xDesc,
                                    convprimTensorDescriptor_t wDesc, convprimConvolutionDescriptor_t conv,
                                    convprimFusionDescriptor_t fusion, convprimTensorDescriptor_t yDesc,
                                    convprimAlgorithm_t algorithm, size_t workspaceLimit, convprimFilterForm_t form,
                                    convprimPlan_t *plan);
convprimStatus_t convprimDestroyPlan(convprimPlan_t plan);
/* The kernel with the workspace that it needs, and the size of the prepared filter (0 for a filter as given). Either
 * output may be null. */
convprimStatus_t convprimGetPlan(convprimPlan_t plan, convprimAlgorithmResult_t *kernel, size_t *preparedBytes);
/* Writes w to `prepared` in the form that the plan's kernel reads, which suits that plan alone. */
convprimStatus_t convprimPrepareFilter(convprimHandle_t handle, convprimPlan_t plan, const void *w, void *workspace,
                                       size_t bytes, void *prepared);
/* input and output are x and y, or dy and dx, and `filter` is w or the prepared filter. These and z must be aligned to
 * 16 bytes. With a fusion, beta, z and bias are as in the fused call; without, beta scales the output and both are
 * null. */
convprimStatus_t convprimRunPlan(convprimHandle_t handle, convprimPlan_t plan, double alpha, const void *input,
                                 const void *filter, void *workspace, size_t bytes, double beta, const void *z,
                                 const void *bias, void *output);
/* The same for a fusion with any parts. */
convprimStatus_t convprimRunFusedPlan(convprimHandle_t handle, convprimPlan_t plan, const void *input,
                                      const void *filter, void *workspace, size_t bytes,
                                      const convprimFusionData_t *data, void *output);

#ifdef __GNUC__
#pragma GCC visibility pop
#endif
#ifdef __cplusplus
}
#endif
#endif /* CONVPRIM_H */
