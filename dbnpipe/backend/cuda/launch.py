"""Kernel launches, which overlap with the end of the previous kernel where the GPU allows it."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

from .overlap import Accesses, Readiness, get_active_tracker

IS_INTERPRETED: bool = triton.knobs.runtime.interpret
HOPPER_CAPABILITY = (9, 0)
NOTHING_IS_READY = tl.constexpr(Readiness.NOTHING.value)
EVERYTHING_IS_READY = tl.constexpr(Readiness.EVERYTHING.value)


def launch_kernel(
    kernel: Any,
    program_count: int,
    *arguments: object,
    accesses: Accesses | None = None,
    **options: object,
) -> None:
    """Launch `kernel`, which must call `wait_for_previous_kernel` before it accesses memory.

    With `accesses`, it instead has a parameter `readiness`, and calls `wait_for_weights` if it
    reads them early, then `wait_for_inputs`, and last `wait_before_exit`.
    """
    if not program_count:
        return
    is_dependent = supports_dependent_launch()
    options |= {"IS_DEPENDENT": is_dependent, "launch_pdl": is_dependent, "enable_fp_fusion": True}
    launch = kernel[(program_count,)]
    if accesses is None:
        launch(*arguments, **options)
    elif tracker := get_active_tracker():
        with tracker.schedule_kernel(accesses) as readiness:
            launch(*arguments, readiness=readiness.value, **options)
    else:
        launch(*arguments, readiness=Readiness.NOTHING.value, **options)


@cache
def supports_dependent_launch() -> bool:
    """Return whether the GPU has programmatic dependent launch, which hides launch latency."""
    return not IS_INTERPRETED and torch.cuda.get_device_capability() >= HOPPER_CAPABILITY


def supports_descriptors() -> bool:
    """Return whether the GPU has a tensor memory accelerator, which the interpreter emulates."""
    return IS_INTERPRETED or supports_dependent_launch()


@cache
def get_shared_memory_bytes() -> int:
    """Return the most shared memory that one program may use."""
    if IS_INTERPRETED:
        return 2**20
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return properties.shared_memory_per_block_optin


@triton.jit
def wait_for_previous_kernel(IS_DEPENDENT: tl.constexpr) -> None:
    """Wait until the previous kernel's writes are visible, and let the next one be scheduled."""
    if IS_DEPENDENT:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_weights(readiness: tl.tensor, IS_DEPENDENT: tl.constexpr) -> None:
    if IS_DEPENDENT:  # noqa: SIM102, as it must be evaluated at compile time
        if readiness == NOTHING_IS_READY:
            tl.extra.cuda.gdc_wait()


@triton.jit
def wait_for_inputs(readiness: tl.tensor, IS_DEPENDENT: tl.constexpr) -> None:
    if IS_DEPENDENT:
        if readiness != EVERYTHING_IS_READY:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_before_exit(readiness: tl.tensor, IS_DEPENDENT: tl.constexpr) -> None:
    if IS_DEPENDENT:  # noqa: SIM102
        if readiness == EVERYTHING_IS_READY:
            tl.extra.cuda.gdc_wait()


# Triton's own helpers cost microseconds per call on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up_to_power_of_two(value: int) -> int:
    return 1 << max(value - 1, 0).bit_length()
