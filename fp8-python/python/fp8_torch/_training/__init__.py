"""What training needs beyond one layer on one GPU."""

__all__: list[str] = []
