"""What a report says when its accuracy is not to be trusted, and what to do about it."""

import math
from collections.abc import Iterator, Sequence

from ..artifact.schema import Accuracy, Layer, Search
from ..config.targets import Target, nearest_with
from ..runtime.accuracy.order import AS_SQNR_DB
from ..search.goal import RUINED_DB

POOR_ACCURACY = "accuracy is poor"
ABOUT_ACCURACY = ("accuracy is", "the figure of")  # How the notices of a measured accuracy begin.
_POOR_DB = 15.0
# Where a rescue starts. At 8.4 dB, distilgpt2 picks another word one time in four.
_POOR_ORDER_DB = RUINED_DB - AS_SQNR_DB
_LOST_DB = 10.0  # Below the whole, for a part or a sample to be worth naming.
_MISSED_DB = 1.0


def accuracy_notices(
    target: Target,
    output_names: Sequence[str],
    layers: Sequence[Layer],
    accuracy: Accuracy | None,
    search: Search | None,
) -> Iterator[str]:
    by_noise = dict.fromkeys(layer["layer"] for layer in sorted(layers, key=lambda layer: -layer["noise"]))
    noisiest = ", ".join(list(by_noise)[:3]) or "no layer in particular"
    no_room = (
        ""
        if "int16" in target.features
        else f", on a target with int16 such as {nearest_with(target, frozenset({'int16'}))}"
    )
    if accuracy:
        remedy = f". Most noise comes from {noisiest}; --min-sqnr widens the layers that matter{no_room}"
        yield from _poor(accuracy, output_names, remedy if target.quantised else "", no_room)
        if not accuracy["held_out"] and not accuracy["random_data"]:
            yield (
                f"the figure of {accuracy['sqnr_db']} dB means little, as no sample could be kept from calibration to "
                "measure it on; give at least a few dozen"
            )
    if search and not search.get("reached"):
        yield (
            f"the goal of {search.get('goal')} {search.get('unit')} was not reached: the closest is "
            f"{search.get('after')}, and most of the remaining noise comes from {noisiest}"
            + f". Layers can be widened only{no_room[1:]}"
            * bool(no_room)
        )
    elif search and len(trials := search.get("trials", [])) > 1 and trials[0]["chosen"]:
        yield (
            f"--compress found nothing cheaper that keeps {search['goal']} {search['unit']}; the page plots what it "
            "tried. Give a lower goal with --min-sqnr, or more calibration samples"
        )
    elif search and search.get("rescue"):
        yield (
            f"in 8 bits this model gives only {search['before']} dB, so {search['widened']} layers were widened to 16; "
            "--activations int8 keeps them narrow"
        )
    elif search and accuracy and search.get("unit") == "dB" and accuracy["sqnr_db"] < search["goal"] - _MISSED_DB:
        yield (
            f"the goal of {search['goal']} dB holds on the calibration samples, but those held out give "
            f"{accuracy['sqnr_db']}; give more samples, or ask for more"
        )


def _poor(accuracy: Accuracy, output_names: Sequence[str], remedy: str, no_room: str) -> Iterator[str]:
    whole, part, sample = min(accuracy["by_output"]), accuracy["worst_part"], accuracy["worst_sample"]
    if whole < _POOR_DB:
        yield f"{POOR_ACCURACY}: {whole} dB on {output_names[accuracy['by_output'].index(whole)]}{remedy}"
    elif (order := accuracy.get("order_db", math.inf)) < _POOR_ORDER_DB:
        yield f"{POOR_ACCURACY} in the order of the largest logits: {order} dB on the gaps between them{remedy}"
    elif part and part["sqnr_db"] < min(whole - _LOST_DB, 2 * _POOR_DB):
        is_poor = part["sqnr_db"] < _POOR_DB
        yield (
            f"{POOR_ACCURACY if is_poor else 'accuracy is uneven'}: {part['sqnr_db']} dB on {part['name']}, which is "
            f"far smaller than the rest of its output and shares its scale. --split-outputs or --io-scales channel "
            f"gives it a scale of its own, and --min-sqnr 30 widens the port{no_room}"
        )
    elif sample["sqnr_db"] < min(accuracy["sqnr_db"] - _LOST_DB, _POOR_DB):
        yield (
            f"{POOR_ACCURACY} on sample {sample['name']}: {sample['sqnr_db']} dB. It may lie outside the range of the "
            "others; calibrate on more samples like it"
        )
