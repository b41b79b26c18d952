// Shares the engine's grids with grids.rs. The build fails if one changes its type or its size.

#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

struct Grids {
    const uint64_t (*iq1)[2048];
    const uint64_t (*iq2_xxs)[256];
    const uint64_t (*iq2_xs)[512];
    const uint64_t (*iq2_s)[1024];
    const uint32_t (*iq3_xxs)[256];
    const uint32_t (*iq3_s)[512];
};

extern "C" const Grids snapserve_grids = {
    &iq1s_grid, &iq2xxs_grid, &iq2xs_grid, &iq2s_grid, &iq3xxs_grid, &iq3s_grid,
};
