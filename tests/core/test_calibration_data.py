import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import armpipe
from armpipe import ArmpipeError
from armpipe.data import samples
from armpipe.ir.dtypes import DType
from helpers import U85, Function

ONE = {"x": ((1, 3), DType.FP32)}
TWO = ONE | {"ids": ((1, 2), DType.INT64)}
X = np.arange(36, dtype=np.float32).reshape(12, 1, 3)
IDS = np.arange(24).reshape(12, 1, 2)


def test_every_form_gives_the_same_samples(tmp_path):
    np.savez(tmp_path / "position.npz", X, IDS)
    np.savez_compressed(tmp_path / "name.npz", ids=IDS.astype(np.int32), x=X.astype(np.float64))
    (tmp_path / "folder").mkdir()
    for index in range(12):  # 10 must come after 9.
        np.savez(tmp_path / "folder" / f"sample{index}.npz", X[index], IDS[index])
    labelled = TensorDataset(torch.tensor(X[:, 0]), torch.tensor(IDS[:, 0]), torch.zeros(12))
    for source in [
        tmp_path / "position.npz",
        str(tmp_path / "name.npz"),
        tmp_path / "folder",
        (X, IDS),
        {"ids": IDS, "x": X},
        zip(X, IDS, strict=True),
        ({"x": x, "ids": ids, "label": 0} for x, ids in zip(X, IDS, strict=True)),
        DataLoader(labelled, batch_size=5),
    ]:
        x, ids = samples.read(source, TWO)
        np.testing.assert_array_equal(x, X, strict=True)
        np.testing.assert_array_equal(ids, IDS, strict=True)


def test_one_input_may_be_a_bare_array(tmp_path):
    np.save(tmp_path / "x.npy", X)
    for source in (tmp_path / "x.npy", X, X[:, 0], list(torch.tensor(X))):
        np.testing.assert_array_equal(samples.read(source, ONE)[0], X)


def spoilt(array, value):
    array = array.copy()
    array[7, 0, 1] = value
    return array


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ((spoilt(X, np.nan), IDS), "sample 7: input x holds NaN or infinity"),
        (zip(spoilt(X, np.inf), IDS, strict=True), "sample 7: input x holds NaN or infinity"),
        ((X, spoilt(IDS, 2**40)), "sample 7: input ids has values that do not fit int32"),
        ((X.astype(np.uint8), IDS), "input x is uint8, but the model takes float32"),
        ((X, IDS.astype(np.float32)), "input ids is float32, but the model takes int64"),
        ((X[:, :, :2], IDS), r"input x has shape \[12, 1, 2\]"),
        ((X, IDS[:5]), "different numbers of samples"),
        ({"x": X, "idz": IDS}, r"model's inputs are \['x', 'ids'\]"),
        ([], "no samples"),
    ],
)
def test_bad_data_is_refused_by_sample_and_input(source, message):
    with pytest.raises(ArmpipeError, match=message):
        samples.read(source, TWO)


def test_random_data_is_flagged():
    build = armpipe.compile(Function(torch.tanh), (torch.ones(8),), target=U85, random_calibration=True)
    assert build.report["accuracy"]["random_data"]
    assert "random data" in build.report["notices"][0]
