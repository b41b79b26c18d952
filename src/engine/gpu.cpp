// Tells gpu.rs how long a cache the devices can address. This uses the engine's private header.

#include "llama-model.h"

#include <algorithm>
#include <cstdio>

static bool can_address(ggml_backend_dev_t * devices, size_t bytes) {
    ggml_tensor tensor = {};
    tensor.type        = GGML_TYPE_I8;
    std::fill_n(tensor.ne, GGML_MAX_DIMS, 1);
    std::fill_n(tensor.nb, GGML_MAX_DIMS, 1);
    tensor.ne[0] = bytes;
    for (; *devices; devices++) {
        if (!ggml_backend_dev_supports_op(*devices, &tensor)) {
            return false;
        }
    }
    return true;
}

// Of the layers that keep every token. A sliding window's ring does not grow with the context.
static int64_t widest_row(const llama_hparams & shape) {
    uint32_t width = 0;
    for (uint32_t layer = 0; layer < shape.n_layer(); layer++) {
        if (!shape.is_swa(layer)) {
            width = std::max({width, shape.n_embd_k_gqa(layer), shape.n_embd_v_gqa(layer)});
        }
    }
    return width;
}

// Gives each slot's context, or else the trained one, cut until one layer's keys of all slots fit in
// a tensor. `as_trained` then makes the model claim that length. Zero if the model does not load.
extern "C" uint32_t snapserve_addressable_context(const char * path, llama_model_params weights,
                                                  const llama_context_params * slots,
                                                  llama_model_kv_override *    as_trained) {
    weights.no_alloc    = true;
    weights.load_mode   = LLAMA_LOAD_MODE_NONE;
    llama_model * model = llama_model_load_from_file(path, weights);
    if (!model) {
        return 0;
    }
    const llama_hparams & shape = model->hparams;
    const size_t row_bytes      = ggml_row_size(slots->type_k, GGML_PAD(widest_row(shape), 32)) * slots->n_seq_max;
    uint32_t     length         = GGML_PAD(slots->n_ctx ? slots->n_ctx / slots->n_seq_max : shape.n_ctx_train, 256);
    while (length > 256 && !can_address(weights.devices, row_bytes * length)) {
        length -= 256;
    }
    as_trained->tag     = LLAMA_KV_OVERRIDE_TYPE_INT;
    as_trained->val_i64 = length;
    snprintf(as_trained->key, sizeof as_trained->key, "%s.context_length", model->arch_name().c_str());
    llama_model_free(model);
    return length;
}
