"""Executing the files that ship, and holding them against their TOSA, bit for bit."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..artifact.manifest import Manifest
from ..data.samples import Samples, one_by_one
from ..errors import ArmpipeError, PluginError, Undefined
from ..extension.records.backends import Backend, Partition
from ..ir.dtypes import Array, DType
from ..ir.ports import Port
from ..tosa import reference
from . import runner
from .execution import execute, run_fast, stored_partitions

_STORED_NOISE = 6  # Samples.
_AT_ONCE = 16  # Samples.


@dataclass(frozen=True)
class Probe:
    """One sample of a partition's inputs, and the outputs that its TOSA defines."""

    inputs: Sequence[Array]
    outputs: Sequence[Array]
    is_noise: bool = False


@dataclass(frozen=True)
class Difference:
    text: str
    probe: Probe


def noise_probes(
    ports: Sequence[Port], real: Sequence[Array] | None, run: Callable[[list[Array]], list[Array]], count: int
) -> list[Probe]:
    """Codes from all over each port's range, from its two ends alone, and from near its zero, in turn.

    The model's own integers may be indices, so they are those of a `real` sample, or else zeros and ones. Where TOSA
    defines no result for a sample, it is tried with zeros for them, then with numbers that differ, and then left out.
    """
    random, probes = np.random.default_rng(0), []
    for index in range(count):
        drawn = [_noise(random, port, index % 3) for port in ports]
        own = real or [random.integers(0, 2, port.shape).astype(port.dtype.numpy) for port in ports]
        for integers in (
            own,
            list(map(np.zeros_like, own)),
            [np.arange(x.size, dtype=np.int32).astype(x.dtype).reshape(x.shape) for x in own],
        ):
            inputs = [x if codes is None else codes for x, codes in zip(integers, drawn, strict=True)]
            with suppress(Undefined):
                probes.append(Probe(inputs, run(inputs), is_noise=True))
                break
    return probes


def _noise(random: np.random.Generator, port: Port, kind: int) -> Array | None:
    if port.model_dtype is DType.BOOL:
        return random.integers(0, 2, port.shape).astype(port.dtype.numpy)
    if port.scale is None and port.dtype is not DType.UINT8:
        return None
    dtype = DType.INT8 if port.dtype is DType.UINT8 else port.dtype  # TOSA takes the same bytes as int8.
    low, high = map(int, dtype.limits)
    if kind == 2:
        codes = random.normal(port.zero_point or 0, high / 8, port.shape).round().clip(low, high)
    else:
        codes = random.choice([low, high], port.shape) if kind else random.integers(low, high + 1, port.shape)
    return np.asarray(codes, dtype.numpy)


def first_difference(backend: Backend, partition: Partition, probes: Sequence[Probe]) -> Difference | None:
    for first in range(0, len(probes), _AT_ONCE):
        group = probes[first : first + _AT_ONCE]
        try:
            actual = execute(backend, partition, [np.stack(x) for x in zip(*(p.inputs for p in group), strict=True)])
        except PluginError:
            raise
        except ArmpipeError as error:
            if len(group) > 1:
                return next(filter(None, (first_difference(backend, partition, [each]) for each in group)), None)
            return Difference(str(error), group[0]) if _by_reference(partition, group[0]) else None
        for index, probe in enumerate(group):
            got = [column[index % len(column)] for column in actual]  # Without inputs there is one sample.
            # The outputs may have come from a faster evaluator, so the reference model has the last word.
            expected = _by_reference(partition, probe) if _compared(partition, probe.outputs, got) else None
            if expected and (text := _compared(partition, expected, got)):
                return Difference(text, probe)
    return None


def _by_reference(partition: Partition, probe: Probe) -> list[Array] | None:
    try:
        return reference.run(partition.files["tosa"], probe.inputs)
    except Undefined:
        return None


def _compared(partition: Partition, expected: Sequence[Array], actual: Sequence[Array]) -> str | None:
    for port, want, got in zip(partition.outputs, expected, actual, strict=True):
        if want.tobytes() != got.tobytes():
            wrong = (np.frombuffer(want.tobytes(), np.uint8) != np.frombuffer(got.tobytes(), np.uint8)).reshape(
                got.size, -1
            )
            return f"{wrong.any(1).sum():,} of the {got.size:,} elements of {port.name} differ from the TOSA's"
    return None


def digest(partitions: Sequence[Partition]) -> str:
    """Of the bytes that a verification is about."""
    contents = (content for partition in partitions for _, content in sorted(partition.files.items()))
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()[:16]


@dataclass(frozen=True)
class Verdict:
    """What became of one stored partition."""

    partition: int
    samples: int
    noise_samples: int
    fault: str | None
    method: str = ""  # If the build has several.

    @property
    def place(self) -> str:
        return f"partition {self.partition}" + f" of {self.method}" * bool(self.method)


def verify_stored(
    manifest: Manifest, files: Mapping[str, bytes], backend: Backend, data: Samples | None
) -> list[Verdict]:
    """Each partition on noise, and on what the user's samples bring to it."""
    partitions, all_parts = stored_partitions(manifest, files), stored_partitions(manifest, files, with_cpu=True)
    probes: list[list[Probe]] = [[] for _ in partitions]
    faults: dict[int, Difference | None] = {}
    counts = [0] * len(partitions)

    def settle(index: int) -> None:
        faults[index] = faults.get(index) or first_difference(backend, partitions[index], probes[index])
        del probes[index][:]

    def recorded(index: int, inputs: list[Array]) -> list[Array]:
        outputs = run_fast(all_parts[index].files["tosa"], inputs)
        if index >= len(partitions):  # The CPU's, which has no stream.
            return outputs
        probes[index].append(Probe(inputs, outputs))
        counts[index] += 1
        if len(probes[index]) == _AT_ONCE:
            settle(index)
        return outputs

    if data:
        for _ in runner.calls(manifest, runner.constants(files), one_by_one(data), recorded):
            pass
    verdicts = []
    for index, partition in enumerate(partitions):
        noise = noise_probes(partition.inputs, None, partial(run_fast, partition.files["tosa"]), _STORED_NOISE)
        probes[index] += noise
        settle(index)
        fault = difference.text if (difference := faults[index]) else None
        if not noise and not counts[index]:
            fault = "its TOSA defines no result for noise, so it cannot be judged; give real samples with --inputs"
        verdicts.append(Verdict(index, counts[index], len(noise), fault))
    return verdicts
