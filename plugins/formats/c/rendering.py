"""The header, the source, the self-test and the CMake fragment. Users' text reaches only comments."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
import numpy as np

from armpipe import api

from .constants import MAGIC, aligned, initialiser
from .conversions import literal
from .program import CSource, Entry, member
from .selftest import comparisons, stored_input, stored_output

_FILES = {"model.h": ".h", "model.c": ".c", "selftest.c": "_selftest.c", "model.cmake": ".cmake"}
_ONLY_METHOD = "model"
_STREAMING_CALLS = 3  # So that the self-test of a model with state shows it being carried.


def render(firmware: api.Firmware, files: Mapping[str, str] = _FILES) -> dict[str, bytes]:
    name, program = firmware.c_name, CSource(firmware)
    if files is _FILES and firmware.board and firmware.board.fragment:
        files = {**files, "model.ld": ".ld"}
    calls = _STREAMING_CALLS if firmware.state else 1
    inexact = comparisons([entry.method.firmware for entry in program.entries])
    entries = [_entry(name, entry, calls, hows) for entry, hows in zip(program.entries, inexact, strict=True)]
    families: dict[str, list[dict[str, Any]]] = {}
    for entry in (entry for entry in entries if entry["method"].family):
        families.setdefault(entry["method"].family, []).append(entry)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"literal": literal, "array": initialiser, "member": member, "aligned": aligned}
    environment.filters |= {"by_channel": _by_channel, "c_type": _stored_type, "comment": _comment}
    environment.globals["chooser"] = _chooser
    context = {
        "name": name,
        "NAME": name.upper(),
        "target": firmware.target,
        "alignment": api.Schedule.ALIGNMENT,
        "magic": MAGIC.decode(),
        "program": program,
        "entries": entries,
        "families": families,
        "several": bool(firmware.methods),
        "state": () if firmware.methods else firmware.state,  # In a struct.
        "kept": firmware.state if firmware.methods else (),  # In the arena.
        "calls": calls,
        "driver": firmware.driver,
        "board": firmware.board,
        "about": firmware.about,
        "sections": _sections(firmware),
        "identity": program.identity if "measure.c" in files else 0,
        **(_variant(next(iter(program.streams.values())).step.commands) if program.streams else {}),
    }
    return {
        name + suffix: environment.get_template(f"{template}.jinja").render(context).encode()
        for template, suffix in files.items()
    }


def _entry(model: str, entry: Entry, calls: int, hows: Sequence[str | None]) -> dict[str, Any]:
    name, (given, wanted) = "_".join(filter(None, (model, entry.method.label))), entry.method.firmware.golden(calls)
    outputs = _labelled("output", entry.schedule.outputs, wanted)
    stem = "stored" if model.startswith("golden") else "golden"  # Or its arrays would have the names of the ports.
    return {
        "name": name,
        "golden": stem + name.removeprefix(model),
        "method": entry.method,
        "turn": entry.first_turn,
        "inputs": [x | stored_input(x["golden"]) for x in _labelled("input", entry.schedule.inputs, given)],
        "ranges": api.input_ranges(entry.method.firmware.guard),
        "outputs": outputs,
        "checked": [x | {"how": how} | stored_output(x["golden"]) for x, how in zip(outputs, hows, strict=True) if how],
    }


def _sections(firmware: api.Firmware) -> dict[str, str]:
    """Where a board's stock project has one for a model, all constants go there."""
    stock = firmware.board and firmware.board.weights.section
    return {
        part: stock or f".rodata.{firmware.c_name}_{part}" for part in ("commands", "weights", "tables", "selftest")
    }


def _comment(text: str) -> str:
    """Lines that cannot end a comment, open one, or join the next line."""
    plain = re.sub(
        r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", "".join(x if x.isprintable() and x != "\\" else " " for x in text)
    )
    return "\n *     ".join(textwrap.wrap(plain, 110))


def _chooser(model: str, family: str, members: Sequence[Mapping[str, Any]]) -> str:
    """The head of the function that finds one size of a method."""
    lengths = ", ".join(f"int32_t length_{axis}" for axis in range(len(members[0]["method"].size)))
    return f"const {model}_sized *{model}_{'' if family == _ONLY_METHOD else f'{family}_'}for_size({lengths})"


def _stored_type(port: api.Port) -> str:
    """To firmware a truth value is a byte."""
    return "uint8_t" if port.dtype is api.DType.BOOL else port.c_type


def _by_channel(port: api.Port) -> tuple[list[float], list[float]]:
    assert port.channels
    scales = np.multiply(port.channels.gains, port.scale or 1)
    return scales.tolist(), (port.channels.centres - scales * (port.zero_point or 0)).tolist()


def _variant(commands: bytes) -> dict[str, int]:
    """The NPU that a stream is for, from the CONFIG register that follows COP1 and the first record's head."""
    config = int.from_bytes(commands[8:12], "little")
    return {"product": config >> 28, "log2_macs": config & 15}


def _labelled(side: str, buffers: Sequence[api.Buffer], golden: Sequence[api.Array]) -> list[dict[str, Any]]:
    """Each port with a label that stays its own in upper case, and with any macro's suffix after it."""
    entries: dict[str, dict[str, Any]] = {}
    for buffer, elements in zip(buffers, golden, strict=True):
        own = buffer.port.name.lower()
        label = own if own == side or own.startswith(f"{side}_") else f"{side}_{own}"
        while label in entries:
            label += f"_{len(entries)}"
        entries[label] = {
            "label": label,
            "port": buffer.port,
            "offset": buffer.offset,
            "size": elements[0].size,
            "golden": elements,
        }
    return list(entries.values())
