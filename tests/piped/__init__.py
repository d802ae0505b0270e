"""A build's C as a program on the host, under the address and undefined-behaviour sanitisers.

Each job that it gives the driver comes down a pipe, and its command stream is executed.
"""

import re
import struct
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from armpipe.ir.ports import Port
from armpipe_plugins.backends.ethos_u.executor import CommandStream
from armpipe_plugins.backends.ethos_u.link.accesses import extent
from helpers import firmware_of

HERE = Path(__file__).parent
INVOKE, START_AND_FINISH, START_AND_POLL, SELFTEST = range(4)
_JOB = 1000
_FLAGS = """
    -std=c99 -O0 -Wall -Wextra -Wpedantic -Wshadow -Werror -D_POSIX_C_SOURCE=200112L -DM_ASYNC
    -fsanitize=address,undefined -fno-sanitize-recover=all
"""


@contextmanager
def firmware(build, *flags):
    build = build if "m.c" in build.files else build.emit("c", name="m")
    with tempfile.TemporaryDirectory() as folder:
        for name in build.report["emitted"]["c"]:
            Path(folder, name).write_bytes(build.files[name])
        flags = *_FLAGS.split(), *flags, *["-DSTATEFUL"] * bool(build.report["state"]), f"-I{HERE}", "-I."
        command = ["cc", *flags, HERE / "main.c", "m.c", "m_selftest.c", "-lm", "-o", "m"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:3000]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([Path(folder, "m")], env={"ASAN_OPTIONS": "detect_leaks=0"}, **pipes) as process:
            yield Firmware(build, process)


class Firmware:
    def __init__(self, build, process):
        self._process, self._random, self.jobs = process, np.random.default_rng(0), 0
        self._build = build
        header = build.files["m.h"].decode()
        self.arena_bytes, self.cache_bytes = map(int, re.findall(r"M_(?:ARENA|CACHE)_SIZE (\d+)", header))
        ports = map(Port.from_json, build.report["inputs"] + build.report["outputs"])
        ends = list(zip(ports, map(int, re.findall(r"_OFFSET (\d+)", header)), strict=True))
        self._inputs, self._outputs = ends[: len(build.report["inputs"])], ends[len(build.report["inputs"]) :]

    def run(self, columns, how=INVOKE):
        """The outputs, stacked over the samples, or else the status of the call that failed."""
        rows = []
        for sample in zip(*columns, strict=True):
            arena = self._noise()
            for (port, offset), values in zip(self._inputs, sample, strict=True):
                arena[offset : offset + port.nbytes] = np.frombuffer(
                    port.encode(np.asarray(values)).tobytes(), np.uint8
                )
            status, arena = self._call(how, arena.tobytes())
            if status:
                return status
            rows.append([port.decode(arena[offset : offset + port.nbytes]) for port, offset in self._outputs])
        return [np.stack(column) for column in zip(*rows, strict=True)]

    def selftest(self):
        return self._call(SELFTEST, self._noise().tobytes())[0]

    def load_weights(self, file):
        return self._call(len(file), self._noise().tobytes() + file)[0]

    def _noise(self):
        return self._random.integers(0, 256, self.arena_bytes, np.uint8)

    def _call(self, how, content):
        self._send(struct.pack("i", how) + content)
        while (status := self._number()) == _JOB:
            commands = self._block()
            self._send(struct.pack("2i", *self._constant_bytes(commands.tobytes())))
            regions = [self._block() for _ in range(4)]
            CommandStream(commands.tobytes()).run({number: region[None] for number, region in enumerate(regions)})
            self.jobs += 1
            self._send(regions[1].tobytes())
        return status, self._block()

    def _constant_bytes(self, commands):
        """No more than the build has, or than the stream reads."""
        jobs = [step.resident or step for step in firmware_of(self._build).steps if hasattr(step, "commands")]
        sizes = [(len(job.weights), len(getattr(job, "copied", b""))) for job in jobs if job.commands == commands]
        return min(sizes, default=(extent(commands, 0), 0))

    def _send(self, content):
        self._process.stdin.write(content)
        self._process.stdin.flush()

    def _number(self):
        word = self._process.stdout.read(4)
        assert len(word) == 4, self._process.stderr.read().decode()[:3000]
        return struct.unpack("i", word)[0]

    def _block(self):
        return np.frombuffer(self._process.stdout.read(self._number()), np.uint8).copy()
