// Puts the engine's caches in memory that cache.rs gives, and tells it which bytes a save or a load
// means. This uses ggml's private header, so the build fails if its tables change.

#include "ggml-backend-impl.h"

#include <cstring>
#include <sys/mman.h>

// Gives memory that reads as zeros and starts on a page, or null.
using Allocate = void * (*)(size_t size);
// Says whether it has taken note of these bytes, in which case they are not copied.
using Note = bool (*)(const void * bytes, size_t size);

static Allocate allocate;
static Note     note;

static void set_tensor(ggml_backend_buffer_t, ggml_tensor * tensor, const void * from, size_t offset, size_t size) {
    char * rows = (char *) tensor->data + offset;
    if (!note(rows, size)) {
        memcpy(rows, from, size);
    }
}

static void get_tensor(ggml_backend_buffer_t, const ggml_tensor * tensor, void * to, size_t offset, size_t size) {
    const char * rows = (const char *) tensor->data + offset;
    if (!note(rows, size)) {
        memcpy(to, rows, size);
    }
}

// Pages that were given back read as zeros, and take no memory until they are used.
static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    void * base = ggml_backend_buffer_get_base(buffer);
    if (value != 0 || madvise(base, buffer->size, MADV_REMOVE) != 0) {
        memset(base, value, buffer->size);
    }
}

static ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t, size_t size) {
    void * base = allocate(size);
    if (!base) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(base, size);
    buffer->buft             = ggml_backend_cpu_buffer_type();
    buffer->iface.set_tensor = set_tensor;
    buffer->iface.get_tensor = get_tensor;
    buffer->iface.clear      = clear;
    return buffer;
}

// A new context asks for its caches as lists of tensors, and for its other buffers by size.
static ggml_backend_buffer_t allocate_tensors(ggml_backend_buffer_type_t cpu, ggml_tensor ** tensors, int count) {
    ggml_backend_buffer_type ours = *cpu;
    ours.iface.alloc_buffer       = allocate_buffer;
    ours.iface.alloc_buffer_n     = nullptr;
    return ggml_backend_buft_alloc_buffer_n(&ours, tensors, count);
}

// A null `on_allocate` gives later allocations back to the engine.
extern "C" void snapserve_cache_hooks(Allocate on_allocate, Note on_copy) {
    allocate = on_allocate;
    note     = on_copy;
    ggml_backend_cpu_buffer_type()->iface.alloc_buffer_n = on_allocate ? allocate_tensors : nullptr;
}
