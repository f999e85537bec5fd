"""The libraries that ours is compared with. Each is loaded on demand, so any may be absent."""


def torch_modes(mode: str, prefix: str = "") -> tuple[str, ...]:
    """The candidates of `torch._scaled_mm` that a kernel of this accumulation mode is held against.

    A precise kernel is held against the precise modes alone, and a fast one against both.
    """
    return tuple(
        f"{prefix}torch_{s}_{m}"
        for s in ("tensorwise", "rowwise")
        for m in at_least_as_accurate(mode)
    )


def tuned_cublaslt(mode: str, prefix: str = "") -> tuple[str, ...]:
    """The candidates whose fastest is reported as tuned cuBLASLt."""
    return *(f"{prefix}cublaslt_{m}" for m in at_least_as_accurate(mode)), *torch_modes(
        mode, prefix
    )


def at_least_as_accurate(mode: str) -> tuple[str, ...]:
    """The accumulation modes that are at least as accurate as `mode`."""
    return ("precise",) if mode == "precise" else ("fast", "precise")
