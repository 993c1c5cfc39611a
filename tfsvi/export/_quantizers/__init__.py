"""The values of `quantize`, each of which rewrites a float32 TFLite file.

To add one, subclass `Quantizer` in a file here and list it below. Then add its name to
`QUANTIZER_NAMES` in `_tfsvi_light/options.py`, for the command line, which cannot import this.
"""

from tfsvi.export._quantizers.base import Quantizer
from tfsvi.export._quantizers.full_int8 import FullInt8
from tfsvi.export._quantizers.weights_only import Float16, Int8

QUANTIZERS: dict[str | None, type[Quantizer]] = {
    None: Quantizer,
    "float16": Float16,
    "int8": Int8,
    "full_int8": FullInt8,
}
