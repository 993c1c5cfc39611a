"""Refuses a predictor that no file can hold, or that would give its training rows away."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tfsvi._compat import private_keras
from tfsvi._network.signature import Signature
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._refinement.refinement import Refinement
from tfsvi._saving.migrations.table_layers import SoftLimits
from tfsvi._tables.layer import Columns
from tfsvi._tables.ramps import Ramps
from tfsvi.online import OnlinePredictor
from tfsvi.predictor import Predictor

_INTERVAL = 0.05, 0.95  # the quantiles in a regressor's file
_LARGEST_FILE = 2**31 - 2**22  # protobufs and flatbuffers end at 2 GB, and the ops need some room


def ensemble_of(predictor: Any) -> Ensemble:
    """That of a `Predictor`, an `OnlinePredictor` or a fitted estimator."""
    if hasattr(type(predictor), "model_"):  # an estimator, whose module needs an extra
        quantiles = _INTERVAL if hasattr(predictor, "predict_interval") else ()
        predictor = Predictor(predictor.model_, quantiles=quantiles)
    if not isinstance(predictor, Predictor | OnlinePredictor):
        raise TypeError(
            f"`predictor` must be a `tfsvi.Predictor`. Received: {type(predictor).__name__}. "
            "Pass `tfsvi.Predictor(model)`, or a fitted estimator."
        )
    snapshots = list(map(_without_rows, predictor.ensemble.snapshots))
    # The export has its own trace.
    return dataclasses.replace(predictor.ensemble, snapshots=snapshots, is_kept=False)


def _without_rows(snapshot: Snapshot) -> Snapshot:
    """Refuses what format 3 saved of its rows, which cannot be taken out without them."""
    start = "`predictor` comes from tfsvi 0.2.0, and holds"
    layers = private_keras.all_layers(snapshot.inspector.network)
    is_encoded = any(isinstance(each, Columns | SoftLimits | Ramps) for each in layers)
    if is_encoded and snapshot.inspector.memory.encoder_holds_rows:
        raise ValueError(
            f"{start} values of single training rows, which a file would give away. Fit the "
            "estimator again, and export that."
        )
    if snapshot.refinement and not snapshot.refinement.is_exportable:
        raise ValueError(
            f"{start} training rows, which a file would give away. Call `model.refine(x, y)` "
            "again, or fit an estimator again, and export that."
        )
    if isinstance(snapshot.refinement, Refinement) and snapshot.refinement.holds_rows:
        return snapshot.refined(snapshot.refinement.without_rows())
    return snapshot


def refuse_oversized(ensemble: Ensemble, signature: Signature) -> None:
    if (size := sum(each.constant_bytes() for each in ensemble.methods(signature))) > _LARGEST_FILE:
        raise ValueError(
            f"`predictor` needs {size / 2**30:,.1f} GB of float32 constants, past the 2 GB that "
            f'the format can hold. It has `samples={ensemble.samples}` and `method="'
            f'{ensemble.method}"`. Take fewer samples or a smaller network: `method="weights"`, '
            "a shared layer and a layer on sequences store a kernel for each sample."
        )


def refuse_unservable(nodes: Iterable[tf.compat.v1.NodeDef]) -> None:
    for node in nodes:
        if any(word in node.op for word in ("Random", "Multinomial", "TruncatedNormal")):
            raise ValueError(
                f"The network draws random numbers of its own in prediction, at '{node.name}'. An "
                "exported file must give the same answer every time: let that layer follow its "
                "`training` argument."
            )
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ValueError(
                f"The network calls a function that demands XLA, at '{node.name}', and neither "
                "TF Serving nor TFLite has it. Remove that `jit_compile=True`."
            )
