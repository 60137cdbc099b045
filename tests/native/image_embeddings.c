/* image_embeddings MODEL PROJECTOR WIDTH HEIGHT: RGB bytes in, and libmtmd's f32 embeddings out.
 *
 * Where libmtmd makes several chunks of an image, such as a tile and an overview, the last is written.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "mtmd.h"

static int failed(const char *step) {
    fprintf(stderr, "could not %s\n", step);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 5) return failed("understand the arguments");
    uint32_t width = (uint32_t)atoi(argv[3]), height = (uint32_t)atoi(argv[4]);
    size_t size = (size_t)3 * width * height;
    unsigned char *pixels = malloc(size);
    if (!pixels || fread(pixels, 1, size, stdin) != size) return failed("read the pixels");

    llama_backend_init();
    struct llama_model_params loading = llama_model_default_params();
    loading.n_gpu_layers = 0;
    struct llama_model *model = llama_model_load_from_file(argv[1], loading);
    if (!model) return failed("load the model");

    struct mtmd_context_params settings = mtmd_context_params_default();
    settings.use_gpu = settings.warmup = false;
    settings.n_threads = 1;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    mtmd_context *context = mtmd_init_from_file(argv[2], model, settings);
    if (!context) return failed("load the projector");

    mtmd_input_text prompt = {.text = mtmd_default_marker(), .parse_special = true};
#ifdef HAS_TEXT_LEN
    prompt.text_len = strlen(prompt.text);
#endif
    const mtmd_bitmap *image = mtmd_bitmap_init(width, height, pixels);
    mtmd_input_chunks *chunks = mtmd_input_chunks_init();
    if (mtmd_tokenize(context, chunks, &prompt, &image, 1)) return failed("prepare the image");

    for (size_t index = mtmd_input_chunks_size(chunks); index--;) {
        const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, index);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) continue;
        if (mtmd_encode_chunk(context, chunk)) return failed("encode the image");
        size_t count = mtmd_input_chunk_get_n_tokens(chunk) * (size_t)llama_model_n_embd_inp(model);
        return fwrite(mtmd_get_output_embd(context), sizeof(float), count, stdout) != count;
    }
    return failed("find an image among the chunks");
}
