"""Starts SGLang so that it runs a Mamba2 hybrid on a plain CPU, which as shipped it cannot: its
Triton kernels are interpreted. Its scheduler, caches and pools are left as they are."""

import os
import runpy
from collections.abc import Callable
from contextlib import nullcontext

os.environ["TRITON_INTERPRET"] = "1"

import torch  # noqa: E402
from sglang.kernels.ops.mamba import causal_conv1d_triton as kernels  # noqa: E402
from sglang.srt.layers.attention.mamba import causal_conv1d, mamba  # noqa: E402
from triton.runtime.autotuner import Autotuner  # noqa: E402
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle  # noqa: E402

# SGLang has these only on a GPU.
torch.cpu.device = nullcontext
for name in ("causal_conv1d_fn", "causal_conv1d_update"):
    setattr(mamba, name, getattr(causal_conv1d, name))
    setattr(mamba, f"{name}_triton", getattr(kernels, name))
Autotuner._bench = lambda *_arguments, **_options: [0.0]


def with_boolean_mask(access: Callable[..., object], position: int) -> Callable[..., object]:
    """The interpreter makes integers of some masks, and then refuses them."""

    def patched(*arguments: TensorHandle) -> object:
        arguments[position].data = arguments[position].data.astype(bool)
        return access(*arguments)

    return patched


InterpreterBuilder.create_masked_load = with_boolean_mask(InterpreterBuilder.create_masked_load, 2)
InterpreterBuilder.create_masked_store = with_boolean_mask(
    InterpreterBuilder.create_masked_store, 3
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
