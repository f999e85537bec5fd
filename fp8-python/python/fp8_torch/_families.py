"""The families of transformers whose decoder layers compute just what Llama's do."""

FAMILIES = ("Llama", "Mistral", "Mixtral", "SmolLM3", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe")


def family_of(kind: type, part: str) -> str | None:
    """The family whose own `part` this class is, such as its "DecoderLayer" or its "MLP"."""
    family = kind.__name__.removesuffix(part)
    return family if family in FAMILIES and kind.__module__.startswith("transformers.") else None
