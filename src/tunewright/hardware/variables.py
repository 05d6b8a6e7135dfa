"""Environment variables that torch and its libraries read once, as they load. The user's own values win."""

import os

DEFAULTS = {
    # Threads that spin for long make a CPU that is shared ten times slower.
    "GOMP_SPINCOUNT": "10000",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors
    # oneDNN builds a kernel for each new shape, and would keep half a GiB of those that never come again.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256",
    "LRU_CACHE_CAPACITY": "1",
    # On Hopper torch would prefer cuDNN's attention, which is prepared anew for each length, so for each token made.
    "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
    "TRITON_DEFAULT_FP_FUSION": "1",  # its default is about to change, and it warns until one is chosen
}


def set_torch_variables() -> None:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # Every batch has a new size, which fragments a card's fixed segments.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
