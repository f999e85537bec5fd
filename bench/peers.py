"""What the ratios are taken against."""


def cublaslt_best(mode: str, prefix: str = "") -> tuple[str, ...]:
    """The modes of `torch._scaled_mm` that a kernel must beat: the fastest of them counts.

    A precise kernel is held against the precise modes alone.
    """
    modes = ("precise",) if mode == "precise" else ("fast", "precise")
    return tuple(f"{prefix}torch_{s}_{m}" for s in ("tensorwise", "rowwise") for m in modes)
