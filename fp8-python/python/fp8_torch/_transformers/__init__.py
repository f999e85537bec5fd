"""Loading and saving the models of transformers.

transformers is optional and slow to import, so the modules beside this one are imported on demand.
"""

import importlib.util
import os
import sys
import warnings
from typing import TYPE_CHECKING, Any

from torch import nn

if TYPE_CHECKING:
    from .._serving._find import Filter
    from .._serving._schemes import SchemeName

_TOO_OLD = "transformers is missing or too old; run `pip install 'fp8-torch[transformers]'`"


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    scheme: "SchemeName | None" = None,
    filter: "Filter | None" = None,
    *,
    model_class: Any = None,
    sparse: bool = True,
    prune: bool = False,
    fuse: bool = True,
    **kwargs: Any,
) -> Any:
    """Loads a model of transformers onto `FrozenLinear` layers, with no 16-bit copy of it.

        model = fp8_torch.from_pretrained("Qwen/Qwen3-8B-FP8", device_map="cuda")

    An FP8 checkpoint keeps its codes, its scales and its way to quantize activations. A plain one
    is quantized one layer at a time as it loads. The model's `save_pretrained` writes it in FP8.

    Args:
        name_or_folder: A name on the hub, or a model's folder.
        scheme: For a plain checkpoint, that of `quantize_`, by default "row". For an FP8 one,
            "sparse" requires every layer to have the zeros of 2:4 sparsity.
        filter: As in `quantize_`. An FP8 layer that it leaves out is decoded.
        model_class: A class of transformers, such as `AutoModel`. By default, the one that the
            config names.
        sparse: Run those layers of an FP8 checkpoint that have the zeros of 2:4 sparsity on the
            sparse kernels.
        prune: As in `quantize_`, for a plain checkpoint.
        fuse: As in `quantize_`.
        kwargs: Those of transformers' `from_pretrained`, such as `device_map`, `dtype` or
            `revision`.

    Raises:
        ImportError: transformers is missing or too old.
        OSError: There is no such model.
        ValueError: The checkpoint is malformed, or does not fit its model. The message names the
            layer.
    """
    if not _is_installed():
        raise ImportError(f"from_pretrained: {_TOO_OLD}")
    from ._loading import Options, load

    options = Options(scheme, filter, sparse, prune, fuse)
    return load(os.fspath(name_or_folder), model_class, options, kwargs)


def save_pretrained(model: Any, folder: str | os.PathLike[str], **kwargs: Any) -> None:
    """Saves a model of transformers in FP8, however its layers came to be frozen.

    After `from_pretrained`, or `quantize_` of the whole model, the model's own method does the
    same. `kwargs` are that method's.

    Raises:
        TypeError: It is not a model of transformers.
    """
    if not hasattr(model, "save_pretrained"):
        raise TypeError(
            f"save_pretrained: `model` must be a model of transformers, but it is a "
            f"{type(model).__name__}; save its `state_dict()`"
        )
    adopt(model)
    model.save_pretrained(folder, **kwargs)


def adopt(model: nn.Module) -> None:
    """Tells transformers and PEFT that the model has frozen layers, if the program uses them."""
    if "transformers" not in sys.modules:
        return
    if not _is_installed():
        if hasattr(model, "save_pretrained"):
            warnings.warn(
                f"`save_pretrained` will not write a valid model: {_TOO_OLD}", stacklevel=4
            )
        return
    from ._quantizer import attach

    attach(model)
    if importlib.util.find_spec("peft"):
        from ._lora import register

        register()


def _is_installed() -> bool:
    """Whether transformers is there, with the loader that version 5 brought."""
    names = ("transformers", "transformers.core_model_loading")
    return all(importlib.util.find_spec(name) for name in names)
