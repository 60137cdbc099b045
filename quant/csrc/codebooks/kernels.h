/* All the codebook kernels, compiled once for each instruction set by the file that includes this. */
#include "codebooks.h"
#include "simd.h"

#include "layouts.h"
#include "nearest.h"
#include "encode.h"
#include "feedback.h"

#define KERNELS(name) {name, encode_rows, decode_row, round_group, lay_out_blocks}
