"""armpipe compile and armpipe check"""

import sys
from contextlib import redirect_stdout
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ..artifact import folder
from ..config.options import STAGES, Options
from ..errors import ArmpipeError
from ..extension import registry
from ..extension.boards import find_board
from ..extension.request import Request
from ..report.summary import placement, summary
from . import boards
from .console import AsJson, Quiet, board_names, print_json, progress, results, target_names, warn
from .methods import calibration_of
from .preprocessing import with_preprocessing

Model = Annotated[Path, typer.Argument(help="A .onnx or .tflite file, or a .pt2 from torch.export.save.")]
TargetName = Annotated[
    str | None,
    typer.Option("--target", "-t", help="An NPU or another target from list-targets.", autocompletion=target_names),
]
BoardName = Annotated[
    str | None,
    typer.Option("--board", "-b", help="A board from list-boards, or a file.", autocompletion=board_names),
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail if a layer would stay on the CPU.")]
Disabled = Annotated[list[str] | None, typer.Option("--disable-plugin", metavar="NAME", help="Leave a plugin out.")]
Methods = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Take only these of the model's methods.")]
Sizes = Annotated[str | None, typer.Option(metavar="N,HxW", help="Make a method for each size of the dynamic axes.")]
InputShapes = Annotated[
    list[str] | None, typer.Option(metavar="NAME=1x512", help="Fix the dynamic axes of an ONNX or TFLite input.")
]
FixedInputs = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="Make an ONNX or TFLite input a constant.")
]
StatePairs = Annotated[
    list[str] | None, typer.Option(metavar="OUTPUT=INPUT|auto", help="Keep an output as state for the next call.")
]

_SWITCHES = ("per_channel", "verify")  # Flags that can also turn an option off.


def _option(panel: str, text: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar, show_default=False)


_accuracy, _speed, _board, _edges = (
    partial(_option, panel) for panel in ("Accuracy", "Speed and size", "Board", "Inputs, outputs and firmware")
)


@with_preprocessing
def compile_command(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The build folder. An earlier build is replaced.")],
    board: BoardName = None,
    target: TargetName = None,
    calibration: Annotated[
        list[str] | None,
        _accuracy(
            "Sample inputs: a folder of images or WAVs, .npz, .csv, .pt. Or METHOD=PATH for each method, or a "
            "MODULE:FUNCTION that calls them.",
            metavar="PATH",
        ),
    ] = None,
    random_calibration: Annotated[
        bool, _accuracy("Calibrate on noise, to see cycles and memory.", "--random-calibration")
    ] = False,
    recipe: Annotated[Path | None, _accuracy("A TOML file of options and of settings by layer.")] = None,
    quantize: Annotated[bool, _accuracy("Quantise for a target that has floats too.", "--quantize")] = False,
    activations: Annotated[
        str | None,
        _accuracy("The type of all activations. By default armpipe chooses for each layer.", metavar="int8|int16"),
    ] = None,
    weights: Annotated[
        str | None, _accuracy("The type of all weights. Default: int8.", metavar="int8|int4|int16")
    ] = None,
    per_channel: Annotated[
        bool | None, _accuracy("Scale weights by channel, as by default, or by tensor.", "--per-channel/--per-tensor")
    ] = None,
    min_sqnr: Annotated[float | None, _accuracy("The accuracy to reach. 0 accepts any.", metavar="DB")] = None,
    labels: Annotated[Path | None, _accuracy("A class for each calibration sample, as .npy or text.")] = None,
    max_top1_drop: Annotated[
        float | None, _accuracy("Stay this near the float model's top-1.", metavar="POINTS")
    ] = None,
    output_kind: Annotated[
        list[str] | None,
        _accuracy("What an output is for: values, relative, logits or probabilities.", metavar="[NAME=]KIND[:AXIS]"),
    ] = None,
    compress: Annotated[bool, _speed("Find the cheapest build that keeps the accuracy goal.", "--compress")] = False,
    weight_loss_db: Annotated[float | None, _speed("SQNR to spend on smaller weights. Default: 0.25.")] = None,
    optimise: Annotated[
        str | None, _speed("Aim for the fewest cycles, or the least RAM.", metavar="speed|size")
    ] = None,
    effort: Annotated[int | None, _speed("How long to search with Vela. Default: 1.", metavar="0|1|2")] = None,
    cpu: Annotated[str | None, _board("The host core. Work moves to it where that is faster.", metavar="CORE")] = None,
    ram: Annotated[str | None, _board("The most RAM to use, such as 256KiB.", metavar="SIZE")] = None,
    flash: Annotated[str | None, _board("The most flash to use, such as 2MiB.", metavar="SIZE")] = None,
    sram_weights: Annotated[str | None, _board("The most weights to keep in SRAM, or 0.", metavar="SIZE")] = None,
    latency: Annotated[str | None, _board("The longest that a call may take, such as 30ms.", metavar="TIME")] = None,
    vela_config: Annotated[Path | None, _board("A vendor's Vela .ini file.")] = None,
    system_config: Annotated[str | None, _board("The name of a system in Vela's .ini file.")] = None,
    memory_mode: Annotated[str | None, _board("The name of a memory mode in Vela's .ini file.")] = None,
    hop: Annotated[
        str | None, _speed("Take N new steps of a window in each call, and keep the rest as state.", metavar="AXIS:N")
    ] = None,
    io_layout: Annotated[str | None, _edges("The order of axes of 4-D ports.", metavar="model|nhwc")] = None,
    io_scales: Annotated[
        str | None, _edges("Give each port one scale, or one for each channel.", metavar="tensor|channel")
    ] = None,
    split_outputs: Annotated[
        bool, _edges("Give each unlike part of an output its own port.", "--split-outputs")
    ] = False,
    image_mean: Annotated[
        str | None, _edges("Take uint8 pixels, and have the NPU subtract this mean.", metavar="R,G,B")
    ] = None,
    image_std: Annotated[
        str | None, _edges("Take uint8 pixels, and have the NPU divide by this.", metavar="R,G,B")
    ] = None,
    emit: Annotated[list[str] | None, _edges("The firmware formats to write.", metavar="c,tflite,pte")] = None,
    name: Annotated[str | None, _edges("What firmware calls the model. Default: the file's name.")] = None,
    method: Methods = None,
    sizes: Sizes = None,
    input_shape: InputShapes = None,
    fix_input: FixedInputs = None,
    state: StatePairs = None,
    strict: Strict = False,
    verify: Annotated[bool | None, _edges("Execute the command stream. Default: yes.", "--verify/--no-verify")] = None,
    disable_plugins: Disabled = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
    dump: Annotated[list[str] | None, typer.Option(help=f"Print the graph after {', '.join(STAGES)}.")] = None,
    **stated: Any,
) -> None:
    """Compile a model.

    Example: armpipe compile model.pt2 --target ethos-u85-256 --calibration samples.npz -o out
    """
    flags = locals() | stated | {"image_mean": _numbers(image_mean), "image_std": _numbers(image_std)}
    # Flags that were not given leave the recipe's options as they are.
    given = {field.name: flags.get(field.name) for field in fields(Options)}
    given = {
        key: value for key, value in given.items() if value is not None and (value is not False or key in _SWITCHES)
    }
    request = Request.of(target, recipe, given, model.stem)
    folder.check_replaceable(output)
    request.start()
    with progress(quiet) as shown, redirect_stdout(sys.stderr if as_json else sys.stdout):
        from ..delivery import deliver

        build = deliver(model, None, calibration_of(calibration), labels, request, shown)
    build.save(output)
    warn(build.report["notices"])
    if as_json:
        print_json(build.report)
    elif not quiet:
        results().print(f"{summary(build.report)}\n  report      {output / 'report.html'}")


def check_command(
    model: Model,
    board: BoardName = None,
    target: TargetName = None,
    recipe: Annotated[Path | None, typer.Option(help="A TOML file of options and of settings by layer.")] = None,
    quantize: Annotated[bool, typer.Option("--quantize", help="Quantise for a target that has floats too.")] = False,
    method: Methods = None,
    sizes: Sizes = None,
    input_shape: InputShapes = None,
    fix_input: FixedInputs = None,
    state: StatePairs = None,
    strict: Strict = False,
    disable_plugins: Disabled = None,
    as_json: AsJson = False,
    quiet: Quiet = False,
) -> None:
    """Say what will run on the target, what will not, and which boards it fits. It needs no data and saves nothing.

    Example: armpipe check model.pt2 --board himax-we2
    """
    # Placement does not depend on the searches, and budgets cannot be judged without them.
    quick = {
        "effort": 0,
        "min_sqnr": 0,
        "weight_loss_db": 0,
        "compress": False,
        "strict": False,
        "emit": (),
        "dump": (),
    }
    quick |= dict.fromkeys(("max_top1_drop", "latency", "board", "cpu", "ram", "flash", "image_mean", "image_std"))
    given = {"quantize": quantize, "disable_plugins": disable_plugins, "method": method, "sizes": sizes}
    given |= {"input_shape": input_shape, "fix_input": fix_input, "state": state}
    flags = {key: value for key, value in given.items() if value}
    plugins = registry.installed()
    named = [find_board(board, plugins)] if board else []
    candidates = named or list(plugins.boards.values())
    if target is None and not candidates:
        raise ArmpipeError("give a --target, or a --board")
    request = Request.of(target or candidates[0].target, recipe, quick | flags, model.stem)
    with progress(quiet) as shown:
        from ..delivery import survey

        def surveyed(name: str, optimise: str) -> dict[str, Any]:
            if (plugins.target(name).family, optimise) == (request.target.family, "speed"):
                return report
            system = dict.fromkeys(("vela_config", "system_config", "memory_mode"))
            return survey(model, Request.of(name, recipe, quick | flags | system | {"optimise": optimise}, ""), shown)

        report = survey(model, request, shown)
        alike = [x for x in candidates if not target or plugins.target(x.target).family == request.target.family]
        verdicts = boards.fits(alike, surveyed)
    warn(report["notices"])
    if as_json:
        facts = {key: report[key] for key in ("target", "operators", "cpu_ops", "cpu_layers", "notices")}
        print_json(facts | {"partitions": len(report["partitions"]), "boards": verdicts})
    elif not quiet:
        results().print("\n".join([*placement(report), *boards.as_lines(verdicts)]))
    if strict and report["cpu_ops"]:
        raise ArmpipeError(f"--strict: {', '.join(report['cpu_ops'])} would stay on the CPU")


def _numbers(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(word) for word in text.strip("[]() ").replace(",", " ").split()]
    except ValueError:
        raise ArmpipeError(f"expected numbers such as 0.485,0.456,0.406, not {text!r}") from None
