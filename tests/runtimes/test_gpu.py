"""LiteRT's GPU accelerator runs dense files whole, and gives the CPU's answers.

Its WebGPU backend runs here on SwiftShader, a Vulkan driver for CPUs that comes with Chromium.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from environments import run

from tests.export.files import DENSE_FILES, dense_file
from tests.helpers import assert_same
from tfsvi.export import _litert

CHROMIUM = Path("/usr/lib/chromium")

RUN = """
import json, sys
import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import GpuOptions, HardwareAccelerator, Options

rows, outputs = json.load(sys.stdin)
gpu_alone = Options(HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
model, key = CompiledModel.from_file(sys.argv[1], options=gpu_alone), "serving_default"
inputs = {"features": model.create_input_buffer_by_name(key, "features")}
buffers = {name: model.create_output_buffer_by_name(key, name) for name in outputs}
found = {name: [] for name in outputs}
for row in rows:
    inputs["features"].write(np.float32(row))
    model.run_by_name(key, inputs, buffers)
    for name, (size, dtype) in outputs.items():
        found[name].append(buffers[name].read(size, np.dtype(dtype).type).tolist())
print(json.dumps(found))
"""


@pytest.mark.parametrize("batch_size", [1, None])
@pytest.mark.parametrize("name", DENSE_FILES)
def test_the_gpu_accelerator_agrees_with_the_cpu(name, batch_size, tmp_path, monkeypatch):
    if not (driver := CHROMIUM / "vk_swiftshader_icd.json").exists():
        pytest.fail(f"{driver} is missing. Install Debian's `chromium`.", pytrace=False)
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(CHROMIUM))  # for its Vulkan loader
    report, x = dense_file(name, tmp_path, batch_size=batch_size)
    rows = np.float32([*x[:16], [1, 1, np.inf]])  # the last has no answer
    expected = _litert.run(report.path.read_bytes(), {"features": rows}, 1)
    outputs = {key: (each[0].size, each.dtype.name) for key, each in expected.items()}
    request = json.dumps([rows.tolist(), outputs])
    found = json.loads(run([sys.executable, "-c", RUN, report.path], request))
    for key, values in expected.items():
        own = np.reshape(found[key], values.shape)
        assert_same(own[:-1], values[:-1], rtol=2e-3, atol=2e-3)  # its sines are rough
        assert values.dtype == bool or np.isnan(own[-1]).all()
