"""The standard metadata, read with the field numbers of its schema.

`tests/runtimes/test_support.py` reads it with TFLite Support's own classes.
"""

import io
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import ModelT

from _tfsvi_light.description import read
from tests.export.files import answers, small
from tfsvi import export
from tfsvi.export._flatbuffer import Flatbuffer
from tfsvi.export._metadata import with_metadata

pytestmark = pytest.mark.slow


class Table(flatbuffers.table.Table):
    def text(self, field):
        return self.String(self.Pos + self.Offset(4 + 2 * field)).decode()

    def tables(self, field):
        at = self.Offset(4 + 2 * field)
        starts = [self.Vector(at) + 4 * each for each in range(at and self.VectorLen(at))]
        return [Table(self.Bytes, self.Indirect(each)) for each in starts]


def standard(content):
    """Each input's and output's description and lists of labels, by name and in order."""
    model = ModelT.InitFromPackedBuf(content)
    entry = [each for each in model.metadata if each.name == b"TFLITE_METADATA"][-1]
    data = bytes(model.buffers[entry.buffer].data)
    assert data[4:8] == b"M001"
    (graph,) = Table(data, int.from_bytes(data[:4], "little")).tables(3)

    def labels(file):
        return zipfile.ZipFile(io.BytesIO(content)).read(file.text(0)).decode().splitlines()

    return [
        {x.text(0): (x.text(1), *map(labels, x.tables(6))) for x in graph.tables(field)}
        for field in (2, 3)
    ]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    labels = {"features": ["a", "b", "c"], "targets": ["price"]}
    return export.tflite(small(), tmp_path_factory.mktemp("file") / "m.tflite", labels=labels)


def described_as(report, **description):
    return with_metadata(Flatbuffer(report.path.read_bytes()), report.description | description)


def tensors(*names, shape=(None, 3), dtype="float32"):
    return [{"name": name, "shape": list(shape), "dtype": dtype} for name in names]


def test_tensors_are_named_in_the_files_order(report):
    content = report.path.read_bytes()
    inputs, outputs = standard(content)
    assert inputs == {"features": ("a, b, c",)}
    assert list(outputs) == list(Flatbuffer(content).positions("outputs"))
    assert outputs["mean"] == ("Expected target: price",)
    assert len({about for about, *_ in outputs.values()} - {""}) == len(outputs)
    assert zipfile.ZipFile(report.path).read("labels.txt") == b"price\n"
    assert read(report.path) == report.description
    assert answers(content, features=np.ones((2, 3), "f"))["mean"].shape == (2, 1)


def test_each_head_has_its_own_labels_on_one_tensor(report):
    heads = [
        {"name": "a", "targets": ["x", "y", "z"]},
        {"name": "a_b", "classes": ["i", "é", "猫"]},
    ]
    outputs = tensors("a_b_probabilities", "a_b_prediction_set", "a_mean", "a_variance", "drift")
    found = standard(described_as(report, heads=heads, outputs=outputs))[1]
    assert [x[1:] for x in found.values()] == [(["i", "é", "猫"],), (), (["x", "y", "z"],), (), ()]
    assert all(about for about, *_ in found.values())


def test_an_action_is_an_index_into_its_labels(report):
    heads, outputs = [{"name": "", "actions": ["go", "ask"]}], tensors("action", dtype="int32")
    found = standard(described_as(report, heads=heads, outputs=outputs))[1]
    assert found["action"][1] == ["go", "ask"]


def test_no_label_shifts_the_list(report):
    classes = ["two\nlines", "", " \t", "old\rmac\r\n", "\0", "last"]
    outputs = tensors("probabilities", shape=(1, 6))
    content = described_as(report, heads=[{"name": "", "classes": classes}], outputs=outputs)
    _, lines = standard(content)[1]["probabilities"]
    assert lines == ["two lines", "''", r"' \t'", "old mac", r"'\x00'", "last"]
    # Android's reader counts offsets from the start of the file, and cannot inflate.
    (entry,) = zipfile.ZipFile(io.BytesIO(content)).infolist()
    assert content[int.from_bytes(content[-6:-2], "little") :].startswith(b"PK\1\2")
    assert (entry.compress_type, entry.date_time[0]) == (zipfile.ZIP_STORED, 1980)


def test_names_differ_as_java_identifiers(report):
    inputs = tensors("a b", "a_b", "2024", "年齢", "state")
    found = standard(described_as(report, inputs=inputs))[0]
    assert list(found) == ["input_0", "input_1", "input_2", "input_3", "state"]
    assert found["input_3"] == ("年齢",)


def test_it_adds_under_a_kilobyte(report):
    file = Flatbuffer(report.path.read_bytes())
    file.model.metadata = [x for x in file.model.metadata if x.name != b"TFLITE_METADATA"]
    assert 0 < report.size - len(file.content()) < 1000
