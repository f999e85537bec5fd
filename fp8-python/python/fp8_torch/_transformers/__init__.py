"""Loading and saving the models of transformers."""

__all__: list[str] = []
