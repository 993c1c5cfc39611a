"""A predictor's ensemble as plain data, so that its pickle names none of tfsvi's inner classes."""

from typing import Any

import keras

from tfsvi._compat import private_keras
from tfsvi._network.inspector import Inspector
from tfsvi._network.signature import Signature
from tfsvi._prediction.calibration import Calibration
from tfsvi._prediction.ensemble import Ensemble
from tfsvi._prediction.snapshot import Snapshot
from tfsvi._saving import migrations, state
from tfsvi._saving.migrations.steps import Saved
from tfsvi._saving.network import network_config, pop_network, require_loadable
from tfsvi._saving.state import ModelState
from tfsvi._utils.named_weights import own_entries

_OPTIONS = "samples", "seed", "method", "quantiles", "only", "costs", "output_draws"


def saved_ensemble(ensemble: Ensemble) -> Saved:
    saved: dict[str, Any] = {name: getattr(ensemble, name) for name in _OPTIONS}
    saved["calibration"] = ensemble.calibration._asdict() if ensemble.calibration else None
    saved["snapshots"] = list(map(_saved_snapshot, ensemble.snapshots))
    return migrations.versioned(saved)


def loaded_ensemble(saved: Saved) -> Ensemble:
    saved = migrations.upgraded("predictor", saved)
    snapshots = list(map(_loaded_snapshot, saved["snapshots"]))
    calibration = Calibration(**saved["calibration"]) if saved["calibration"] else None
    options = {name: saved[name] for name in _OPTIONS if name in saved}
    return Ensemble(snapshots, is_kept=True, calibration=calibration, **options)


def _saved_snapshot(snapshot: Snapshot) -> Saved:
    """Keras' configs, and the copied values as each layer would save them."""
    inspector = snapshot.inspector
    require_loadable(inspector.network)
    with snapshot.frozen():
        stores = list(map(own_entries, _layers(inspector)))
    return {
        **network_config(inspector.network),
        "likelihoods": keras.saving.serialize_keras_object(inspector.likelihoods),
        "signature": snapshot.signature.get_config(),
        "stores": stores,
        state.KEY: ModelState(inspector.memory, refinement=snapshot.refinement).to_array(),
    }


def _loaded_snapshot(saved: Saved) -> Snapshot:
    network = pop_network(saved, safe_mode=False)  # a pickle can run any code anyway
    inspector = Inspector(network, keras.saving.deserialize_keras_object(saved["likelihoods"]))
    if not inspector.signature:
        inspector.adopt(Signature.from_config(saved["signature"]))
    own = ModelState(inspector.memory)
    own.assign(ModelState.from_array(saved[state.KEY]))
    for layer, store in zip(_layers(inspector), saved["stores"], strict=True):
        layer.load_own_variables(store)
    return Snapshot(inspector).refined(own.refinement)


def _layers(inspector: Inspector) -> list[keras.Layer]:
    return [layer for owner in inspector.owners for layer in private_keras.all_layers(owner)]
