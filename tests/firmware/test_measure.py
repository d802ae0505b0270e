"""armpipe measure, over the serial port of a Corstone-300 in QEMU. Its counts of cycles mean nothing."""

import json
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import pytest
import serial
import torch
from streaming import Gru

import armpipe
from armpipe.cli.measuring import _entry, measure
from armpipe.extension import registry
from armpipe_plugins.backends.ethos_u import simulator
from armpipe_plugins.backends.ethos_u.hardware import ACCELERATORS
from armpipe_plugins.backends.ethos_u.link.accesses import accesses
from armpipe_plugins.backends.ethos_u.link.editing import EditedStream
from armpipe_plugins.backends.ethos_u.simulator.npu import SimulatedNpu
from armpipe_plugins.backends.ethos_u.simulator.qemu import booted
from armpipe_plugins.backends.ethos_u.simulator.tools import Deadline
from helpers import U55, cli, firmware_of, normal

DRIVER = (
    f"-DETHOSU_DRIVER={Path(__file__).parent / 'pmu_driver'}",
    f"-DSTAND_IN={Path(simulator.__file__).parent}/stand_in",
)


@cache
def case(seed):
    torch.manual_seed(seed)
    x = normal(1, 1, 8)
    return armpipe.compile(Gru().eval(), (x[0],), board="corstone-300", calibration=x, effort=0, emit="corstone-300")


@pytest.fixture(scope="module")
def image(qemu, tmp_path_factory):
    case(0).save(out := tmp_path_factory.mktemp("measure") / "out")
    for arguments in (["-S", out / "corstone-300", "-B", out.parent, "-DMEASURE=ON", *DRIVER], ["--build", out.parent]):
        subprocess.run(["cmake", *arguments], check=True, capture_output=True)
    return out.parent / "application.elf"


@contextmanager
def board(image, folder, spoil=lambda machine: None):
    """The address of its serial port, for pyserial."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (folder / "console.txt").touch()
    with booted(image, folder, Deadline(120), f"tcp:{address},server=on,wait=off,nodelay=on") as machine:
        spoil(machine)
        npu = SimulatedNpu(machine, ACCELERATORS[U55], firmware_of(case(0)).driver)
        npu.serve("model_serve")

        def serve():
            with suppress(armpipe.ArmpipeError, ValueError, OSError):  # QEMU ends with the block.
                npu.serve()

        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"socket://{address}"
    thread.join()


def test_a_board_that_gives_the_hosts_bits_passes(image, tmp_path):
    with board(image, tmp_path) as port:
        done = cli("measure", image.parent / "out", "--port", port, "--timeout", "60")
    assert (done.returncode, "outputs are the host's" in done.stdout) == (0, True), done.stderr
    assert "counted no cycles" in done.stderr
    measured = json.loads((image.parent / "out/report.json").read_text())["measured"]
    assert measured == {"calls": 3, "cycles": 0, "call_cycles": 0, "latency_ms": None}


def test_a_changed_weight_is_caught(image, tmp_path):
    def spoil(machine):
        """A bias, since a change to the coded weights would stop the executor."""
        (job,) = firmware_of(case(0)).steps
        stored = machine.read(0x70000000, 65536)
        stream = EditedStream((job.resident or job).commands)
        start = next(x.start for each in stream.operations for x in accesses(stream, each) if x.name == "SCALE")
        at = stored.index(job.resident.copied if job.resident else job.weights) + start + 2
        machine.write(0x70000000 + at, bytes([stored[at] ^ 1]))

    with board(image, tmp_path, spoil) as port, pytest.raises(armpipe.ArmpipeError, match="differ from the host's"):
        measure(case(0), port, 115200, 60, 3)


def test_each_fault_of_the_line_is_named_and_the_next_run_passes(image, tmp_path, monkeypatch):
    def failure(build, port, seconds=60):
        with pytest.raises(armpipe.ArmpipeError) as error:
            measure(build, port, 115200, seconds, 1)
        return str(error.value)

    with board(image, tmp_path) as port:
        assert "of another build" in failure(case(1), port)
        line = type(serial.serial_for_url(port, do_not_open=True))
        write, read_until = line.write, line.read_until
        with monkeypatch.context() as patch:
            patch.setattr(
                line, "write", lambda self, data: write(self, data[:9] + data[10:] if len(data) > 12 else data)
            )
            assert "lost or changed on its way to the board" in failure(case(0), port)
        with monkeypatch.context() as patch:
            patch.setattr(line, "read_until", lambda self, end: (x := read_until(self, end))[len(x) > 18 :])
            assert "lost or changed on its way from the board" in failure(case(0), port)
        with monkeypatch.context() as patch:
            patch.setattr(line, "write", lambda self, data: write(self, data[:-1]))
            assert "did not answer in full within 0.2 s" in failure(case(0), port, 0.2)
        assert measure(case(0), port, 115200, 60, 2).report["measured"]["calls"] == 2
    assert "cannot use the serial port" in failure(case(0), str(tmp_path / "ttyACM0"))


def test_counts_become_milliseconds_by_each_processors_clock():
    renesas = registry.installed().boards["renesas-ra8p1"]
    assert _entry(500_000, 1_200_000, 3, renesas)["latency_ms"] == 1.2
    assert _entry(500_000, 4_000, 3, renesas)["latency_ms"] == 1.0  # The CPU slept.
