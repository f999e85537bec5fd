"""Fine-tuning that keeps a 2:4 pattern."""

from typing import TypeVar

from torch import Tensor, nn
from torch.nn import functional

from .._linear import Float8Linear
from .._recipe import Recipe, RecipeName, as_recipe
from .._serving._convert import replace_
from .._serving._linear import FrozenLinear
from .._sparse import sparse_prune
from .._training._passes import linear

Model = TypeVar("Model", bound=nn.Module)


class SparseFloat8Linear(Float8Linear):
    """A `Float8Linear` that uses only the two largest of every four weights.

    The others get a gradient of zero, so SGD and Adam leave a pruned weight at zero, and there is
    no mask to store, save or shard. The products are dense. `quantize_` with the scheme "sparse"
    freezes it, and needs `prune=True` after an optimizer that mixes gradients, such as Muon.
    """

    def forward(self, input: Tensor) -> Tensor:
        k = self.in_features
        kept = sparse_prune(functional.pad(self.weight.detach(), (0, -k % 4)))[:, :k] != 0
        return linear(input, self.weight.where(kept, 0), self.bias, self.recipe)


def convert_to_sparse_training(model: Model, recipe: Recipe | RecipeName = "rowwise") -> Model:
    """Makes the sparse layers of `model` trainable in FP8, with their pattern, and returns it.

        calibrate(model, batches, "sparse")
        train(convert_to_sparse_training(model))
        quantize_(model, "sparse")

    Each gets a new weight in the model's dtype, so make the optimizer afterwards. Static scales are
    dropped. Dense FP8 layers stay frozen, and pass gradients on.

    Raises:
        ValueError: There is no such recipe, or no sparse layer.
    """
    recipe = as_recipe(recipe)
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, FrozenLinear) and layer.sparse
    }
    if not layers:
        raise ValueError(
            "convert_to_sparse_training: `model` must have sparse layers, but it has none; first "
            "use `calibrate` or `quantize_` with the scheme 'sparse'"
        )
    for name, layer in layers.items():
        sizes = layer.in_features, layer.out_features
        trained = SparseFloat8Linear(*sizes, bias=False, device="meta", recipe=recipe)
        trained.weight, trained.bias = nn.Parameter(layer.dequantize()), layer.bias
        replace_(model, name, trained.train(layer.training))
    return model
