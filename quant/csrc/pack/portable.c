#include "kernels.h"

const Kernels portable_kernels = KERNELS("portable");
