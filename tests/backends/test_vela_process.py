"""Vela's worker: its time limit, its end with its parent, and the cache of its results."""

import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from armpipe import ArmpipeError
from armpipe_plugins.backends.ethos_u.vela import cache, compiler, process
from graphs import INT8, builder, convolved, graph_of, tensor, through_vela
from helpers import U55, U85


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """The arguments of each real run of Vela, with an empty cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    seen = []
    monkeypatch.setattr(compiler, "call", lambda *args: (seen.append(args), process.call(*args)))
    return seen


def convolution(outputs=8):
    return graph_of(convolved(builder(), tensor(INT8, 1, 8, 8, 4), outputs, (3, 3)))


def test_the_same_request_runs_vela_once(runs):
    assert through_vela(convolution(), U55) == through_vela(convolution(), U55)
    assert len(runs) == 1
    through_vela(convolution(), U85), through_vela(convolution(9), U55)
    assert len(runs) == 3


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + b"?" + data[100:]]
)
def test_a_damaged_entry_is_made_again(runs, damage):
    first = through_vela(convolution(), U55)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert through_vela(convolution(), U55) == first
    assert len(runs) == 2


def test_an_entry_under_another_name_is_not_taken(runs):
    cache.write("one", b"content")
    (cache.folder() / "one").rename(cache.folder() / "other")
    assert cache.read("other") is None


def test_a_cache_that_cannot_be_written_is_no_error(runs, tmp_path):
    (tmp_path / "armpipe").write_text("a file in its way")
    assert through_vela(convolution(), U55).cycles > 0


def test_the_cache_keeps_to_its_bound_with_several_writers(runs, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1 << 20)

    def use(index):
        content = bytes([index % 40]) * 100_000
        cache.write(str(index % 40), content)
        assert cache.read(str(index % 40)) in (content, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(120)))
    assert 1 << 19 < sum(path.stat().st_size for path in cache.folder().iterdir()) <= 1 << 20


def endless(folder):
    """Arguments on which Vela waits for ever: its model is a pipe that nothing writes."""
    os.mkfifo(folder / "graph.tosa")
    return [f"--output-dir={folder}", "--output-format=raw", str(folder / "graph.tosa")]


def test_a_run_ends_at_the_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv(process.TIME_LIMIT, "1")
    with pytest.raises(ArmpipeError, match=r"did not finish in 1 seconds.*ARMPIPE_VELA_SECONDS") as caught:
        process.call(endless(tmp_path), tmp_path / "log")
    assert not isinstance(caught.value, process.VelaError)
    monkeypatch.setenv(process.TIME_LIMIT, "soon")
    with pytest.raises(ArmpipeError, match="whole number of seconds"):
        process.call([], tmp_path / "log")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_busy_worker_ends_when_its_parent_is_killed(tmp_path):
    script = f"import sys, pathlib, {process.__name__} as p; p.call(sys.argv[2:], pathlib.Path(sys.argv[1]))"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / "log", *endless(tmp_path)]) as parent:
        wait_until((tmp_path / "log").exists)
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        parent.kill()
    assert children
    wait_until(lambda: not any(Path(f"/proc/{child}/fd/0").exists() for child in children))


WITHOUT_POSIX = """
import os, select, signal, subprocess, sys
sys.modules["fcntl"] = sys.modules["resource"] = None
for module, names in ((os, "fork killpg setsid"), (signal, "SIGALRM SIGIO SIGKILL alarm"), (select, "select")):
    for name in names.split():
        delattr(module, name)
"""
COMPILE = """
import torch, armpipe
x, model = torch.randn(16, 1, 8), torch.nn.Linear(8, 4)
build = armpipe.compile(model, (x[0],), target="ethos-u55-128", calibration=x)
assert (build.run(x, reference=True)[0] == build.run(x, stream=True)[0]).all()
"""


def test_a_compile_needs_nothing_that_windows_lacks(tmp_path):
    """Every Python process that it starts runs sitecustomize too. Torch's build for Linux needs those modules."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv[0] == '-c':\n    import torch, torch._dynamo, torch.export\n" + WITHOUT_POSIX
    )
    variables = os.environ | {"PYTHONPATH": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    script = f"import os; assert not hasattr(os, 'fork'){COMPILE}"
    done = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_no_source_file_names_what_windows_lacks():
    root, calls = (
        Path(__file__).parents[2],
        r"(?m)^ *import (fcntl|resource|select)\b|os\.(fork|killpg)|SIGALRM|preexec_fn",
    )
    files = [*root.glob("core/**/*.py"), *root.glob("plugins/**/*.py")]
    assert files and [file for file in files if re.search(calls, file.read_text())] == []
