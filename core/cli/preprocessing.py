"""The flags that say how files become inputs. Each has the name of its field in `Preprocessing`."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer


def _option(text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Images, sound and CSV", metavar=metavar, show_default=False)


_FLAGS = {
    "resize": Annotated[str | None, _option("Resize images: the shorter side, or height x width.", metavar="N|HxW")],
    "interpolation": Annotated[
        str | None, _option("How --resize samples. Default: bilinear.", metavar="bilinear|bicubic|nearest")
    ],
    "crop": Annotated[bool | None, _option("Cut or pad to the input: an image's centre, a sound's start.", "--crop")],
    "channels": Annotated[str | None, _option("Convert to these channels.", metavar="rgb|bgr|rgba|grey|mono")],
    "mean": Annotated[str | None, _option("The model takes (pixel / 255 - mean) / std.", metavar="R,G,B")],
    "std": Annotated[str | None, _option("The divisor that goes with --mean.", metavar="R,G,B")],
    "sample_rate": Annotated[int | None, _option("The rate of sound that the model takes.", metavar="HZ")],
    "resample": Annotated[bool | None, _option("Convert sound of another rate.", "--resample")],
    "columns": Annotated[
        str | None, _option("The CSV columns that the model takes, in its order.", metavar="X,Y,Z|2-4")
    ],
    "label_column": Annotated[
        str | None, _option("The CSV column that is no input, counted from 1.", metavar="NAME|N")
    ],
    "header": Annotated[
        bool | None, _option("Whether a CSV file's first row names its columns.", "--header/--no-header")
    ],
    "classes": Annotated[
        str | None, _option("The classes' names, in the order of the model's scores.", metavar="A,B,C|0-11|FILE")
    ],
}


def with_preprocessing(command: Callable[..., None]) -> Callable[..., None]:
    """The command gets these flags, in place of its last parameter, which takes any keywords."""
    *own, _ = inspect.signature(command).parameters.values()
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in _FLAGS.items()
    ]
    vars(command)["__signature__"] = inspect.Signature([*own, *flags])
    command.__annotations__ |= _FLAGS
    return command
