"""A build in a few lines."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..artifact.manifest import system_of
from ..runtime.accuracy.sqnr import AIM_DB, EXACT_DB


def size(count: int) -> str:
    return f"{count / 2**20:.2f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def placement(report: Mapping[str, Any]) -> list[str]:
    """What is on the target, what is not, and why."""
    placed = report["operators"] - len(report["cpu_layers"])
    parts = len(report["partitions"])
    lines = [
        f"{report['target']}: {placed} of {report['operators']} operators, in {parts} partition{'s' * (parts != 1)}"
    ]
    by_advice: dict[str, list[str]] = {}
    for layer in report["cpu_layers"]:
        where = ", ".join(filter(None, (layer["op"], layer["source"])))
        line = f"  on the CPU  {layer['layer']} ({where}): {layer['reason']}"
        by_advice.setdefault(layer["advice"], []).append(line)
    for advice, layers in by_advice.items():
        lines += [*layers, f"              {advice}"] if advice else layers
    return lines


def verification(report: Mapping[str, Any]) -> str:
    """What is known of the command stream. Empty for a build without one."""
    if not (record := report["verification"]) or not report["partitions"]:
        return ""
    if not record["verified"]:
        return "not verified; `armpipe verify` executes it"
    repairs = f", after {len(record['repairs'])} repair{'s' * (len(record['repairs']) > 1)}" * bool(record["repairs"])
    data = f"{record['samples']} given and {record['noise_samples']} noise samples"
    return f"verified: executed on the host, it gives its TOSA's bits on {data}{repairs}"


def requirements(report: Mapping[str, Any], formats: Iterable[str]) -> list[str]:
    """What firmware must provide: for the driver, and for each of these formats."""
    lines = []
    if driver := report.get("driver"):
        macros = " ".join(f"{macro}={value}" for macro, value in driver["definitions"].items())
        fast = f", and {driver['fast_memory_bytes']:,} bytes of fast memory" * bool(driver["fast_memory_bytes"])
        lines.append(f"  driver      needs {macros}{fast}")
    texts = report.get("requirements", {})
    return lines + [f"  {key:<11} {texts[key]}" for key in formats if key in texts]


def estimate(report: Mapping[str, Any]) -> str:
    return f"{report['estimator']}'s estimate"


def milliseconds(count: float) -> str:
    return f"{count:,.0f} ms" if count >= 100 else f"{count:.3g} ms"


def latency(report: Mapping[str, Any]) -> str:
    """With the margin that the back end gives its estimate."""
    system, time = system_of(report), report["latency_ms"]
    board = f" on {report['board']}" if "system" in report else ""
    margin = f", give or take {system['margin']:.0%}" if "margin" in system else ""
    return f"{milliseconds(time)}{board}{margin} (an estimate; `armpipe measure` gives the true figure)"


def checked_on(accuracy: Mapping[str, Any]) -> str:
    kind = "random" if accuracy["random_data"] else "held-out" if accuracy["held_out"] else "calibration"
    return f"{accuracy['samples']} {kind} sample{'s' * (accuracy['samples'] != 1)}"


def _worst(part: Mapping[str, Any] | None, samples: Sequence[Mapping[str, Any]]) -> list[str]:
    named = [f"{each['sqnr_db']} dB on sample {each['name']}" for each in samples]
    named = [f"{part['sqnr_db']} dB on {part['name']}", *named] if part else named
    return [f"  worst       {'; '.join(named)}"] if named else []


def evaluation(result: Mapping[str, Any]) -> str:
    lines = [f"{result['samples']:,} samples, on {'the executed command stream' if result['stream'] else 'the TOSA'}"]
    if "top1" in result:
        beside = f", and {result['float_top1']:.1%} for the float model" if "float_top1" in result else ""
        lines.append(f"  top-1       {result['top1']:.1%}{beside}")
        lines += [f"  wrong       first on {', '.join(result['wrong'])}"] * bool(result["wrong"])
    if "sqnr_db" in result:
        if result["agreement"] is not None:
            lines.append(f"  agreement   {result['agreement']:.1%} of decisions are the float model's")
        lines.append(f"  error       {result['sqnr_db']} dB SQNR against the float model")
        lines += _worst(result["worst_part"], result["worst_samples"][:3])
    if "metric" in result:
        lines.append(f"  metric      {result['metric']:.6g}")
    return "\n".join(lines)


def compression(search: Mapping[str, Any]) -> str:
    first, chosen = search["trials"][0], next(each for each in search["trials"] if each["chosen"])
    cycles, flash = (chosen[key] / max(first[key], 1) for key in ("cycles", "flash_bytes"))
    scores = "accuracy is estimated to go from {before} to {after} {unit}, for a goal of {goal}".format_map(search)
    basis = f"the estimate rests on {search['samples']} unseen samples"
    return f"to {cycles:.0%} of the cycles and {flash:.0%} of the flash; {scores}; {basis}"


def _method(name: str, report: Mapping[str, Any]) -> str:
    figures = [f"{report['cycles']:,} cycles ({estimate(report)})"] if report.get("cycles") else []
    figures += [f"{report['cpu_cycles']:,} of the CPU (an estimate)"] if report.get("cpu_cycles") else []
    figures += [milliseconds(report["latency_ms"])] if "latency_ms" in report else []
    widened = (
        f" with {search['widened']} places widened" if (search := report["search"]) and search.get("widened") else ""
    )
    return f"  method      {name}: {', '.join([*figures, str(report['accuracy']['sqnr_db'])])} dB{widened}"


def summary(report: Mapping[str, Any]) -> str:
    lines = placement(report)
    lines += [_method(name, own) for name, own in report.get("methods", {}).items()]
    if "cycles" in report and "methods" not in report:
        if report["cycles"] or not report.get("cpu_cycles"):
            lines.append(f"  cycles      {report['cycles']:,} ({estimate(report)})")
        if report.get("cpu_cycles"):
            lines.append(f"  cpu cycles  {report['cpu_cycles']:,} (an estimate from counts of instructions)")
        if "latency_ms" in report:
            lines.append(f"  latency     {latency(report)}")
    if note := system_of(report).get("note"):
        lines.append(f"              {note}")
    if "cycles" in report:
        lines.append(f"  memory      {size(report['ram_bytes'])} RAM, {size(report['flash_bytes'])} flash")
    if "resident_bytes" in report:
        lines.append(
            f"              {size(report['resident_bytes'])} of that RAM holds weights, which the C copies once"
        )
    if more := report.get("with_more_ram"):
        time = milliseconds(more["latency_ms"])
        lines.append(
            f"              --ram {-(-more['ram_bytes'] // 1024)}KiB would keep more weights there, for about {time}"
        )
    if (accuracy := report["accuracy"]) and accuracy["sqnr_db"] == EXACT_DB:
        lines.append(f"  error       none: it gives the model's own results on {checked_on(accuracy)}")
    elif accuracy and report.get("came_quantised"):
        figure = f"{accuracy['sqnr_db']} dB SQNR against the quantised model in its own runtime"
        lines.append(f"  error       {figure}, on {checked_on(accuracy)}")
        lines.append("              runtimes round differently; a layer that is not exact is named in a notice")
    elif accuracy:
        doubt = f" ± {accuracy['uncertainty_db']}" if accuracy.get("uncertainty_db", 0) >= 0.5 else ""
        figure = f"{accuracy['sqnr_db']}{doubt} dB SQNR against the float model"
        lines.append(f"  error       {figure}, on {checked_on(accuracy)}")
        lines += _worst(accuracy["worst_part"], [accuracy["worst_sample"]] if accuracy["worst_sample"] else [])
        if "decisions" in accuracy:
            lines.append(f"  decisions   about {accuracy['decisions']:.1%} should be the float model's (an estimate)")
        if (
            report["quantised"]
            and accuracy["sqnr_db"] < AIM_DB
            and (report["search"] or {"rescue": True}).get("rescue")
        ):
            lines.append(f"              --min-sqnr {AIM_DB:g} asks for more accuracy, whatever it costs")
    else:
        lines.append("  error       not measured; give --calibration to have the result checked")
    if stream := verification(report):
        lines.append(f"  stream      {stream}")
    if sparse := list(dict.fromkeys(layer["layer"] for layer in report.get("layers", ()) if layer.get("sparse"))):
        more = f" and {len(sparse) - 4} more" * (len(sparse) > 4)
        lines.append(f"  sparse      the NPU skips the 2:4 zeros of {', '.join(sparse[:4])}{more}")
    if (search := report["search"]) and "trials" in search:
        lines.append(f"  compressed  {compression(search)}")
    elif search:
        line = f"{search['widened']} layers and ports in 16 bits: "
        line += "from {before} to {after} {unit}".format_map(search)
        if "cycles_before" in search:
            cycles = search.get("cycles_in_flash", report["cycles"] + report.get("cpu_cycles", 0))
            line += f", for {cycles / max(search['cycles_before'], 1) - 1:+.1%} cycles"
            line += f" ({cycles - search['cycles_before']:+,})"
            line += " with the weights in flash" * ("cycles_in_flash" in search)
        lines.append(f"  widened     {line}")
    if emitted := report["emitted"]:
        lines.append(f"  emitted     {', '.join(name for names in emitted.values() for name in names)}")
    lines += requirements(report, emitted)
    lines.append(f"  time        {report['seconds']['total']:.1f} s")
    return "\n".join(lines)
