"""A simulated CUDA device for the CPU build of torch. docs/gpu.md says what it checks and cannot show."""

from simcuda.library import counts, faults, reset_peaks, set_capacity

__all__ = ["counts", "faults", "install", "reset_peaks", "set_capacity"]


def install():
    """Call once, after torch has been imported."""
    from simcuda import library, nccl, operators, runtime

    operators.install()  # First, since the library leaves an operator alone if it has a CUDA kernel.
    library.register_kernels()
    runtime.install()
    nccl.install()
