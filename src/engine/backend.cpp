// Shows backend.rs each graph that a context would run on the CPU, and how its memory is laid out.
// This uses the engine's private headers, so the build fails if what it relies on changes.

#include "ggml-backend-impl.h"
#include "ggml-impl.h"
#include "llama-kv-cache-iswa.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"

// The Rust bindings leave these two out, so context.rs and kernels/program.rs repeat them.
static_assert(LLAMA_STATE_SEQ_VERSION == 4);
static_assert(GGML_N_TASKS_MAX == -1);

// Keeps a tensor's memory from other uses until a node has been computed.
using Hold = void (*)(void * scheduler, ggml_tensor * tensor, ggml_tensor * until);

struct Hooks {
    void * owner;
    // Sees a graph before it gets its memory.
    void (*preview)(void * owner, ggml_cgraph *, Hold, void * scheduler);
    // Runs a graph, whose id is zero or else the same only if the graph is.
    ggml_status (*run)(void * owner, ggml_backend_t engine, ggml_cgraph *, uint64_t id);
};

// A copy of the CPU's back end that shares its settings.
struct Hooked : ggml_backend {
    ggml_backend_t engine;
    Hooks          hooks;
};

static Hooks pending;
static ggml_backend_t (*make_plain)(ggml_backend_dev_t, const char *);

static ggml_backend_t make_hooked(ggml_backend_dev_t device, const char * params) {
    ggml_backend_t engine = make_plain(device, params);
    if (!engine) {
        return nullptr;
    }
    Hooked * hooked = new Hooked{*engine, engine, pending};
    hooked->iface.graph_optimize = [](ggml_backend_t self, ggml_cgraph * graph, ggml_backend_graph_optimize_params * params) {
        const Hooks & hooks = static_cast<Hooked *>(self)->hooks;
        hooks.preview(hooks.owner, graph, params->add_alloc_dep, params->user_data);
    };
    hooked->iface.graph_compute = [](ggml_backend_t self, ggml_cgraph * graph) {
        const Hooked * hooked = static_cast<Hooked *>(self);
        return hooked->hooks.run(hooked->hooks.owner, hooked->engine, graph, graph->uid);
    };
    hooked->iface.free = [](ggml_backend_t self) {
        ggml_backend_free(static_cast<Hooked *>(self)->engine);
        delete static_cast<Hooked *>(self);
    };
    return hooked;
}

// The CPU back ends that are made from now on get these hooks, until this is called with null.
extern "C" void snapserve_backend_hooks(const Hooks * hooks) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (hooks) {
        pending    = *hooks;
        make_plain = cpu->iface.init_backend;
    }
    cpu->iface.init_backend = hooks ? make_hooked : make_plain;
}

static llama_memory_recurrent * recurrent_part(llama_memory_t memory) {
    if (auto * hybrid = dynamic_cast<llama_memory_hybrid *>(memory)) {
        return hybrid->get_mem_recr();
    }
    if (auto * windowed = dynamic_cast<llama_memory_hybrid_iswa *>(memory)) {
        return windowed->get_mem_recr();
    }
    return dynamic_cast<llama_memory_recurrent *>(memory);
}

// The row of the recurrent caches in which a slot's state lies, or -1.
extern "C" int32_t snapserve_recurrent_row(llama_memory_t memory, uint32_t slot) {
    const llama_memory_recurrent * states = recurrent_part(memory);
    return states ? states->cells.at(slot).tail : -1;
}

// Tells the engine how many tokens the state in such a row has seen.
extern "C" void snapserve_recurrent_length(llama_memory_t memory, uint32_t row, uint32_t length) {
    recurrent_part(memory)->cells.at(row).pos = length - 1;
}

// The cells that each slot has for its sliding window, or 0.
extern "C" uint32_t snapserve_window_cells(llama_memory_t memory) {
    if (auto * hybrid = dynamic_cast<llama_memory_hybrid_iswa *>(memory)) {
        memory = hybrid->get_mem_attn();
    }
    auto * caches = dynamic_cast<llama_kv_cache_iswa *>(memory);
    return caches ? caches->get_swa()->get_size() : 0;
}
