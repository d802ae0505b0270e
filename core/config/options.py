"""What a user can choose for one compile."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any

from ..errors import ArmpipeError

if TYPE_CHECKING:
    from .boards import BoardSpec

STAGES = ("import", "lower", "optimise", "calibrate", "quantise", "finish")
_CHOICES: dict[str, Sequence[object]] = {
    "activations": ("int8", "int16"),
    "weights": ("int8", "int4", "int16"),
    "optimise": ("speed", "size"),
    "effort": (0, 1, 2),
    "io_layout": ("model", "nhwc"),
    "io_scales": ("tensor", "channel"),
    **dict.fromkeys(
        ("quantize", "strict", "random_calibration", "per_channel", "verify", "split_outputs", "compress"),
        (True, False),
    ),
}
_KINDS = ("values", "relative", "logits", "probabilities")
_UNITS = {"": 1, "b": 1, "k": 2**10, "kib": 2**10, "kb": 2**10, "m": 2**20, "mib": 2**20, "mb": 2**20}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `armpipe.compile`. All but the metric and the plugins are flags of `armpipe compile` too."""

    quantize: bool = False  # Quantise for a target that also has floats.
    strict: bool = False  # Fail where a layer would stay on the CPU.
    verify: bool = True  # Execute the command stream, and hold it against its TOSA.
    random_calibration: bool = False  # Calibrate on noise, which gives real cycles and no real accuracy.

    method: Sequence[str] | None = None  # The only ones to compile, of a model that has several.
    sizes: Sequence[int | str] | None = None  # Of the dynamic axes, such as 96 or "96x128". Each becomes a method.
    input_shape: Sequence[str] | None = None  # These three are for an imported file: "NAME=1x512" for dynamic axes,
    fix_input: Sequence[str] | None = None  # "NAME=VALUE" for an input that never changes,
    state: Sequence[str] | None = None  # and "OUTPUT=INPUT", or "auto", for ports that carry state. Each may be a dict.

    activations: str = "int8"  # This and the next two are the scheme of each layer that a recipe does not name.
    weights: str = "int8"
    per_channel: bool = True
    weight_loss_db: float = 0.25  # The SQNR that may be spent on weights that compress better.
    min_sqnr: float | None = None  # Widen layers until the outputs reach this many dB,
    max_top1_drop: float | None = None  # or until top-1 is within so many points of the float model's,
    metric: Callable[[list[Any], list[Any]], float] | None = None  # or until metric(float outputs, compiled ones)
    min_metric: float | None = None  # reaches this.

    output_kind: Sequence[str] = ()  # What outputs are for, each as [NAME=]KIND[:AXIS], where the graph misleads.
    compress: bool = False  # Prune, factor and coarsen layers as far as the goal above, or a default one, allows.
    optimise: str = "speed"
    effort: int = 1  # How long Vela is asked for cheaper forms and schedules.
    board: "str | os.PathLike[str] | BoardSpec | None" = None  # A name or a file, in place of a target.
    cpu: str | None = None  # The core beside the NPU. Naming it lets work move there where that is faster.
    ram: int | str | None = None  # Budgets, in bytes or as "256KiB".
    flash: int | str | None = None
    latency: float | str | None = None  # Of each call, in milliseconds or as "500us".
    sram_weights: int | str | None = None  # The most bytes of weights to keep in a board's SRAM.
    vela_config: str | os.PathLike[str] | None = None  # A vendor's Vela .ini file.
    system_config: str | None = None  # Names of sections in that file.
    memory_mode: str | None = None

    resize: int | str | Sequence[int] | None = None  # From here to classes: how files become inputs.
    interpolation: str | None = None
    crop: bool | None = None
    channels: str | None = None
    mean: float | str | Sequence[float] | None = None
    std: float | str | Sequence[float] | None = None
    sample_rate: int | None = None
    resample: bool | None = None
    columns: str | Sequence[str | int] | None = None
    label_column: str | int | None = None
    header: bool | None = None
    classes: str | os.PathLike[str] | Sequence[str | int] | None = None

    hop: str | None = None  # "AXIS:N": each call takes N new steps of the first input's window.
    io_layout: str = "model"
    io_scales: str = "tensor"  # With "channel", a port whose channels are unlike in size has a scale for each.
    split_outputs: bool = False  # An output of unlike parts has a port for each.
    image_mean: Sequence[float] | None = None  # The first input becomes uint8 pixels, for a model that
    image_std: Sequence[float] | None = None  # takes (pixels / 255 - mean) / std.
    emit: Sequence[str] = ()  # Output formats to add to the build.
    name: str | None = None  # What firmware calls the model.
    dump: Sequence[str] = ()  # Stages after which the graph is printed.

    plugins: Sequence[object] = ()  # Modules or objects with hooks, beside those that are installed.
    disable_plugins: Sequence[str] = ()  # Names, as `armpipe plugins` lists them.

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Options":
        """Options from keywords, or an error that names the one at fault."""
        require_known(given, [field.name for field in fields(cls)], "there is no option")
        # None is as good as not given, and NumPy's numbers become Python's, which a recipe can hold.
        given = {key: _plain(value) for key, value in given.items() if value is not None}
        listed = {
            key: _words(x)
            for key, x in given.items()
            if key in ("emit", "dump", "disable_plugins", "sizes", "output_kind")
        }
        listed |= {key: tuple(map(str.lower, listed[key])) for key in listed.keys() & {"emit", "dump"}}
        if (method := given.get("method")) is not None:
            listed["method"] = tuple(map(str, method if _is_list(method) else [method]))
        listed |= {key: _assignments(x) for key, x in given.items() if key in ("input_shape", "fix_input", "state")}
        options = cls(**{**given, **listed})
        for key, choices in _CHOICES.items():
            require_choice(key, getattr(options, key), choices)
        for stage in options.dump:
            require_choice("dump", stage, STAGES)
        for key in ("weight_loss_db", "min_sqnr", "min_metric", "max_top1_drop"):
            if (value := getattr(options, key)) is not None and not is_number(value):
                raise ArmpipeError(f"{key} must be a number, not {value!r}")
        for key in ("name", "cpu", "vela_config", "system_config", "memory_mode"):
            is_path = key == "vela_config" and isinstance(options.vela_config, os.PathLike)
            if not is_path and not isinstance(value := getattr(options, key), str | None):
                raise ArmpipeError(f"{key} must be text, not {value!r}")
        for key in ("image_mean", "image_std"):
            if (value := getattr(options, key)) is not None and not (_is_list(value) and all(map(is_number, value))):
                raise ArmpipeError(f"{key} must be a list of numbers, one for each channel, not {value!r}")
        if options.image_std is not None and min(options.image_std, default=0) <= 0:
            raise ArmpipeError("image_std must be above zero")
        if options.split_outputs and options.io_scales == "channel":
            raise ArmpipeError("give either io_scales=channel or split_outputs, as each cures the same loss")
        goals = [options.min_sqnr, options.max_top1_drop, options.metric]
        if (options.metric is None) != (options.min_metric is None) or len(goals) - goals.count(None) > 1:
            raise ArmpipeError("give either min_sqnr, or both metric and min_metric, or max_top1_drop")
        if (options.max_top1_drop or 0) < 0:
            raise ArmpipeError("max_top1_drop is in points of top-1, such as 1, and cannot be below zero")
        if not _is_list(options.plugins) or any(isinstance(plugin, str | type) for plugin in options.plugins):
            raise ArmpipeError(f"plugins must be a list of modules or instances, not {options.plugins!r}")
        if not isinstance(options.board, str | os.PathLike | None) and not hasattr(options.board, "sram"):
            raise ArmpipeError(f"board must be a name or a path, not {options.board!r}")
        options.budgets()
        parse_size("sram_weights", options.sram_weights)
        options.lengths()
        options.hop_along()
        options.output_kinds()
        options.milliseconds()
        return options

    def hop_along(self) -> tuple[int, int] | None:
        """The axis and the number of steps."""
        if self.hop is None:
            return None
        if not (parts := re.fullmatch(r"(-?\d) *: *([1-9]\d{0,8})", str(self.hop).strip())):
            raise ArmpipeError(f"hop must be an axis and a number of steps, as in 1:8, not {self.hop!r}")
        return int(parts[1]), int(parts[2])

    def lengths(self) -> list[tuple[int, ...]]:
        """Each of the `sizes`, as one length for all dynamic axes or one for each."""
        if wrong := [x for x in self.sizes or () if not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8})*", str(x))]:
            raise ArmpipeError(f"sizes must be such as 96 or, for two dynamic axes, 96x128, not {wrong[0]!r}")
        return list(dict.fromkeys(tuple(map(int, str(size).split("x"))) for size in self.sizes or ()))

    def output_kinds(self) -> dict[str, tuple[str, int | None]]:
        """The kind and the class axis by the output's name. "" is every output."""
        kinds = {}
        for text in self.output_kind:
            if not (parts := re.fullmatch(rf"(?:(.+)=)?({'|'.join(_KINDS)})(?::(-?\d))?", text)):
                raise ArmpipeError(f"output_kind must be {', '.join(_KINDS)}, or such as mask=logits:1, not {text!r}")
            kinds[parts[1] or ""] = parts[2], int(parts[3]) if parts[3] else None
        return kinds

    @property
    def has_goal(self) -> bool:
        """--min-sqnr 0 is none: it accepts anything."""
        return (self.min_sqnr or 0) > 0 or (self.max_top1_drop, self.metric) != (None, None)

    def quickest(self) -> "Options":
        """For a build that a search only prices."""
        return replace(self, effort=0, optimise="speed", ram=None, flash=None)

    @property
    def board_spec(self) -> "BoardSpec | None":
        """The board, once it has been looked up."""
        return None if isinstance(self.board, str | os.PathLike) else self.board

    def milliseconds(self) -> float:
        """The time that one call may take."""
        if self.latency is None:
            return math.inf
        parts = re.fullmatch(r"(\d*\.?\d+(?:e-\d+)?)\s*(ms|us|µs|s|)", str(self.latency).strip().lower())
        if not parts or not float(parts[1]):
            raise ArmpipeError(f"latency must be a time such as 30ms, 500us or 0.5s, not {self.latency!r}")
        return float(parts[1]) * {"s": 1000, "ms": 1, "": 1}.get(parts[2], 0.001)

    def budgets(self) -> tuple[float, float]:
        """The bytes of RAM and of flash that the model may take."""
        board = self.board_spec
        ram = board.ram_bytes if board and self.ram is None else self.ram
        flash = board.weights.size if board and self.flash is None else self.flash
        return parse_size("ram", ram), parse_size("flash", flash)


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def require_choice(key: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ArmpipeError(f"{key} must be {' or '.join(str(choice).lower() for choice in choices)}, not {value!r}")


def require_known(keys: Iterable[str], known: Iterable[str], complaint: str) -> None:
    known = list(known)
    for key in keys:
        if key not in known:
            raise ArmpipeError(f"{complaint} {key!r}; {suggestion(key, known)}")


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(str(word), known, n=3, cutoff=0.5)
    if close:
        return f"did you mean {' or '.join(map(repr, close))}?"
    return (
        f"there are {', '.join(map(repr, known[:12]))}{' and more' * (len(known) > 12)}" if known else "there are none"
    )


def _plain(value: Any) -> Any:
    if _is_list(value):
        return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value
    return value.tolist() if hasattr(value, "tolist") else value


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple)


def _assignments(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{name}={_plain(each)}" for name, each in value.items())
    return tuple(map(str, value if _is_list(value) else [value]))


def _words(value: Any) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\s,]+", ",".join(map(str, value if _is_list(value) else [value]))))


def parse_size(key: str, size: int | str | None) -> float:
    if size is None:
        return math.inf
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([a-z]*)", str(size).strip().lower())
    if not parts or parts[2] not in _UNITS:
        raise ArmpipeError(f"{key} must be a size such as 262144, 256KiB or 1.5MiB, not {size!r}")
    return int(float(parts[1]) * _UNITS[parts[2]])
