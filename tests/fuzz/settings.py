"""What a seed is compiled for, and with."""

import random
import re

from armpipe.extension import registry
from armpipe_plugins.backends.ethos_u.hardware import ACCELERATORS
from helpers import FP

_SHARED_MODES = ("Sram_Only", "Shared_Sram")
_DEDICATED_MODES = ("Dedicated_Sram_256KB", "Dedicated_Sram_384KB", "Dedicated_Sram_512KB")


def settings(seed, script):
    """The keywords of `campaign.checked`."""
    draw = random.Random(f"settings {seed}")

    def chance(probability):
        return draw.random() < probability

    if seed % 10 == 0:
        return {"target": FP}
    options = {"effort": int(chance(0.03)), "activations": "int16" if chance(0.2) else "int8"}
    options |= {"per_channel": chance(0.95), "io_layout": "nhwc" if chance(0.1) else "model"}
    if seed % 20 == 1:
        return {"target": "cortex-m55", **options, "as_c": chance(0.3)}
    if seed % 20 == 3:  # With none, some or all of the weights in SRAM.
        board = draw.choice(list(registry.installed().boards.values()))
        memory = draw.choice([{"sram_weights": 0}, {"sram_weights": draw.randint(1, 2000)}, {}])
        return {"target": board.target, "board": board.name, **memory, **options, "as_c": chance(0.3)}
    target = draw.choice(list(ACCELERATORS))
    modes = _SHARED_MODES if "u55" in target else _SHARED_MODES + _DEDICATED_MODES
    options = {"target": target, "memory_mode": draw.choice(modes), **options}
    if seed % 20 == 2:
        return options | {"form": "methods"}
    if seed % 20 in (4, 5):
        return options | {"form": "onnx"}
    if seed % 40 == 6:
        return options | {"form": "hop"}
    if not chance(0.3):
        return options | {"as_c": chance(0.02)}
    ops = [op for op in dict.fromkeys(re.findall(r"aten\.\w+", script)) if chance(0.4)]
    return (
        options
        | draw.choice([{"refused": ops}] * 3 + [{"in_float": ops}, {"cpu": "cortex-m55"}])
        | {"as_c": chance(0.2)}
    )
