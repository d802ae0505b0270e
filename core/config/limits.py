"""How large a job may be. Each limit is checked before the memory or time that it guards is spent."""

from dataclasses import dataclass

from ..errors import ArmpipeError

_SPLIT = "compile a smaller model, or a part of it at a time"


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str

    def check(self, subject: object, count: int) -> None:
        if count > self.most:
            raise ArmpipeError(f"{subject} has {count:,} {self.unit}, and the limit is {self.most:,}; {self.remedy}")


CALLS = Limit(50_000, "operator calls", "export one step of a long loop, with its state in buffers")
TENSOR = Limit(1 << 28, "elements in one tensor", "use a smaller input, or split the layer")
CONSTANTS = Limit(1 << 30, "elements in weights and in tensors computed from them alone", _SPLIT)
ACTIVATIONS = Limit(1 << 33, "elements in the tensors that one sample passes through", "use a smaller input")
MODEL_FILE = Limit(1 << 32, "bytes when unpacked", _SPLIT)
GRAPH_FILE = Limit(1 << 28, "bytes in the description of its graph", CALLS.remedy)
NPZ_FILE = Limit(1 << 31, "bytes when unpacked", "give a folder of smaller files, or .npy files")
PIXELS = Limit(1 << 27, "pixels", "use a smaller image")
SOUND = Limit(1 << 27, "samples of sound", "cut it into clips, or give --crop to use only its start")
