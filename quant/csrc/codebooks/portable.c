#include "kernels.h"

const Kernels portable_codebooks = KERNELS("portable");
