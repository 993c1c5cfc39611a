"""TFLite Support, on which Android Studio's model binding is built, reads the standard metadata."""

import json

from environments import python_3_11, python_with, run

import tfsvi
from tests.helpers import classification_data, eager, mlp

READ = """
import json, sys
from tflite_support import metadata

file = metadata.MetadataDisplayer.with_model_file(sys.argv[1])
labels = {
    name: file.get_associated_file_buffer(name).decode()
    for name in file.get_packed_associated_file_list()
}
print(json.dumps([json.loads(file.get_metadata_json()), labels]))
"""


def test_tflite_support_reads_the_names_and_the_labels(tmp_path):
    model = eager(mlp(3), tfsvi.likelihoods.Categorical())
    model.fit(*classification_data(), verbose=0)
    labels = {"classes": ["cat", "chien\nloup", "猫"]}
    report = tfsvi.export.tflite(tfsvi.Predictor(model), tmp_path / "m.tflite", labels=labels)
    python = python_with("support", "tflite-support==0.4.4", "numpy<2", python=python_3_11())
    found, files = json.loads(run([*python, "-c", READ, report.path]))

    (graph,) = found["subgraph_metadata"]
    for side in ("input", "output"):
        names = [each["name"] for each in graph[f"{side}_tensor_metadata"]]
        assert names == [each["name"] for each in report.description[f"{side}s"]]
    outputs = {each["name"]: each for each in graph["output_tensor_metadata"]}
    assert outputs["probabilities"] == {
        "name": "probabilities",
        "description": "Of each class",
        "content": {"content_properties_type": "FeatureProperties", "content_properties": {}},
        "associated_files": [{"name": "labels.txt", "type": "TENSOR_AXIS_LABELS"}],
    }
    assert files == {"labels.txt": "cat\nchien loup\n猫\n"}
    assert found["min_parser_version"] == "1.0.0"
