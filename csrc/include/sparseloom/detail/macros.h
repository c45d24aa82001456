#pragma once

/// On a namespace, exports what that block declares. All other symbols of the library are hidden.
#define SPARSELOOM_API [[gnu::visibility("default")]]

#ifdef __CUDACC__
#define SPARSELOOM_HOST_DEVICE __host__ __device__
#else
#define SPARSELOOM_HOST_DEVICE
#endif
