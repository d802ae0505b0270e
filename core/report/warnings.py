"""What a report says when its accuracy is in doubt, and what to do about it."""

from collections.abc import Iterator, Sequence

from ..artifact.schema import Accuracy, Layer, SearchEntry
from ..config.targets import Target, nearest_with
from ..search.goal import RUINED_KEPT

POOR_ACCURACY = "accuracy is poor"

_POOR_DB = 15.0
_LOST_DB = 10.0  # Below the whole, for a sample to be worth naming.
_MISSED_DB = 1.0


def noisiest(layers: Sequence[Layer]) -> str:
    by_noise = dict.fromkeys(layer["layer"] for layer in sorted(layers, key=lambda layer: -layer["noise"]))
    return ", ".join(list(by_noise)[:3]) or "no layer in particular"


def no_room(target: Target) -> str:
    if "int16" in target.features:
        return ""
    return f". Layers can be widened only on a target with int16, such as {nearest_with(target, frozenset({'int16'}))}"


def accuracy_notices(
    target: Target, output_names: Sequence[str], layers: Sequence[Layer], accuracy: Accuracy
) -> Iterator[str]:
    figure, sample, kept = accuracy["sqnr_db"], accuracy["worst_sample"], accuracy.get("decisions", 1)
    cause = f". Most noise comes from {noisiest(layers)}{no_room(target)}" * target.quantised
    if figure < _POOR_DB:
        name = accuracy["worst_part"]["name"] if accuracy["worst_part"] else output_names[0]
        yield f"{POOR_ACCURACY}: {figure} dB on {name}{cause}"
    elif kept < RUINED_KEPT:
        yield f"{POOR_ACCURACY}: it is expected to keep {kept:.0%} of the float model's decisions{cause}"
    elif sample["sqnr_db"] < min(figure - _LOST_DB, _POOR_DB):
        yield (
            f"{POOR_ACCURACY} on sample {sample['name']}: {sample['sqnr_db']} dB. It may lie outside the range of the "
            "others; calibrate on more samples like it"
        )
    if not accuracy["held_out"] and not accuracy["random_data"]:
        yield (
            f"the figure of {figure} dB means little, as no different sample could be kept from calibration to "
            "measure it on; give at least a few dozen"
        )


def search_notices(
    target: Target, layers: Sequence[Layer], accuracy: Accuracy | None, search: SearchEntry
) -> Iterator[str]:
    goal, unit = search["goal"], search["unit"]
    if not search["reached"]:
        yield (
            f"the goal of {goal} {unit} was not reached: the closest is {search['after']}, and most of the remaining "
            f"noise comes from {noisiest(layers)}{no_room(target)}"
        )
    elif (trials := search.get("trials")) and trials[0]["chosen"]:
        yield (
            f"--compress found nothing cheaper that keeps {goal} {unit}; the page plots what it tried. More "
            "calibration samples give it more to refit layers on"
        )
    elif accuracy and unit == "dB" and not search.get("rescue") and accuracy["sqnr_db"] < goal - _MISSED_DB:
        yield (
            f"the goal of {goal} dB holds on the calibration samples, but those held out give "
            f"{accuracy['sqnr_db']}; give more samples, or ask for more"
        )
