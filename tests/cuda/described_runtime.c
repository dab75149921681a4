/* CUDA's runtime for an H100, as far as cuDNN's frontend needs it to validate an attention. */
int cudaRuntimeGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }

/* These words of cudaDeviceProp hold the compute capability. */
int cudaGetDeviceProperties(int *words, int device) { words[90] = 9; words[91] = 0; return 0; }
