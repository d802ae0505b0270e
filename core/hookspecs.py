"""The hooks. A plugin is a module, named by an entry point in the group `armpipe`, that implements some.

Each is called once, without arguments, and returns records. Their order matters only among
rewrites of one plugin that have the same priority.
The plugin's attribute `ARMPIPE_API`, 1 if absent, is the version of the API that it was written for.
"""

from collections.abc import Iterable

import pluggy

from .config.boards import BoardSpec
from .extension.records.backends import Backend
from .extension.records.formats import Format
from .extension.records.importers import Importer, Translation
from .extension.records.operators import Kernel, Rewrite, SupportCheck, Visitor

hookspec = pluggy.HookspecMarker("armpipe")
hookimpl = pluggy.HookimplMarker("armpipe")


@hookspec
def armpipe_visitors() -> Iterable[Visitor]:
    """How the plugin's operators become TOSA. Two visitors for one operator and target are a conflict."""
    raise NotImplementedError


@hookspec
def armpipe_rewrites() -> Iterable[Rewrite]:
    """Replacements for PyTorch or TOSA operators. Where several apply, the highest priority wins."""
    raise NotImplementedError


@hookspec
def armpipe_support_checks() -> Iterable[SupportCheck]:
    """The limits of the plugin's operators. A layer that fails any check stays on the CPU."""
    raise NotImplementedError


@hookspec
def armpipe_kernels() -> Iterable[Kernel]:
    """C for PyTorch calls that are left to the CPU. One that is not armpipe's own is asked first."""
    raise NotImplementedError


@hookspec
def armpipe_formats() -> Iterable[Format]:
    """The files that the plugin makes of a finished build for an NPU. Two formats of one name are a conflict."""
    raise NotImplementedError


@hookspec
def armpipe_backends() -> Iterable[Backend]:
    """The plugin's targets, and how finished TOSA becomes their files. Two for one target are a conflict."""
    raise NotImplementedError


@hookspec
def armpipe_importers() -> Iterable[Importer | Translation]:
    """Kinds of model file, and their operators in PyTorch's. A translation that is not armpipe's own comes first."""
    raise NotImplementedError


@hookspec
def armpipe_boards() -> Iterable[BoardSpec]:
    """Boards that `--board` can name; `BoardSpec.read` gives one. One that is not armpipe's own comes first."""
    raise NotImplementedError
