// The kernels that are loaded as a device opens, so that no fill or copy has to wait for its code.
// They are one module, since the driver takes some 5 ms to compile even an empty one.

#include "copy_batch.cuh"
#include "fill.cuh"
