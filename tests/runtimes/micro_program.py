"""Builds the C++ program of `export/micro` around a file."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from environments import ROOT, installed, program, run

import tfsvi


def compiler_options(report):
    """Micro's makers publish no headers or sources as a package. XMOS's toolkit has a build."""

    def install(folder):
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--target", folder]
        run([sys.executable, "-m", "pip", "install", *options, "xmos-ai-tools==1.4.2"])

    toolkit = installed("xmos", "1.4.2", install) / "xmos_ai_tools"
    gemmlowp = Path(tf.sysconfig.get_include(), "external/gemmlowp")
    header = tfsvi.export.c_array(report.path, report.path.with_name("model.h"))
    return toolkit / "xinterpreters/libs/linux", [
        f"-DMODEL_ARENA_BYTES={report.arena_bytes * 5 // 4}",  # its tensors are larger
        *(
            "-std=c++17",
            "-Wall",
            "-Werror",
            "-DTF_LITE_STRIP_ERROR_STRINGS",
            "-Dtflite=tflite_micro",
        ),
        *("-I", header.parent, "-isystem", toolkit / "runtime/include", "-isystem", gemmlowp),
        *(ROOT / "export/micro/main.cc", "-o", header.with_name("main")),
    ]


def built(report):
    folder, options = compiler_options(report)
    library = Path(__file__).with_name("exp.cc"), folder / "xtflm_python.so", f"-Wl,-rpath,{folder}"
    run([program("g++", "Install it."), *options, *library])
    return report.path.with_name("main")


def outputs_in(printed, names):
    lines = [line.split() for line in printed.splitlines()]
    return {name: np.float32([x[1:] for x in lines if x[:1] == [name]]) for name in names}
