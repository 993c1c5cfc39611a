"""`MultiWorkerMirroredStrategy`, on two processes."""

import pickle
import signal

import keras
import pytest

from tests.helpers import ROOT, assert_same
from tests.processes import TIMEOUT, Child, require_success, two_workers
from tests.training.distributed import worker_job
from tests.training.distributed.worker_job import OPTIONS, RAW_X, RAW_Y, X, Y

pytestmark = pytest.mark.slow


def test_a_killed_job_resumes_and_ends_as_one_process_would(tmp_path):
    with two_workers(worker_job.__file__, tmp_path, "killed") as (chief, other):
        assert other.wait(TIMEOUT) == -signal.SIGKILL, other.log.read_text()[-3000:]
        assert chief.wait(TIMEOUT) != 0
    with two_workers(worker_job.__file__, tmp_path, "resumed") as workers:
        require_success(*workers)
    chief, other = (pickle.loads((tmp_path / each / "results").read_bytes()) for each in "01")

    single = worker_job.new_model()
    history = single.fit(X, Y, **OPTIONS).history
    assert_same(chief["history"], {name: each[2:] for name, each in history.items()}, atol=1e-5)
    assert_same(chief["weights"], single.get_weights(), atol=1e-5)
    assert_same(chief["score"], single.evaluate(X, Y, verbose=0), atol=1e-5)
    for name in ("history", "weights", "score", "refined", "steered"):
        assert_same(other[name], chief[name], 0, 0)

    assert_same(chief["steered"], worker_job.steered_history(), 1e-3)
    assert "novelty" in chief["refined"]
    assert_same(chief["prediction"], single.predict(X, verbose=0), atol=1e-5)
    for name in ("epoch4.keras", "final.keras"):
        saved = keras.saving.load_model(tmp_path / "0" / name)
        assert_same(saved.predict(X, verbose=0), chief["prediction"])
    assert {each.name for each in (tmp_path / "1").iterdir()} == {"log", "results"}
    first, last = (keras.saving.load_model(tmp_path / f"0/raw{n}.keras") for n in (1, 6))
    assert first.refiner.current()
    assert (last.predict(RAW_X, verbose=0)["mean"] - RAW_Y).std() < 0.5 * RAW_Y.std()

    for results in (chief, other):
        assert "The workers read different batches" in results["sharded"]
        assert "The workers' settings differ" in results["other_n"]
        assert "stopped being finite" in results["diverged"]
        assert_same(results["weights_after_failures"], chief["weights"], 0, 0)
        assert results["epochs_until_stopped"] == [0]


def test_the_example(tmp_path):
    with Child([ROOT / "examples/two_workers.py"], tmp_path / "log") as child:
        require_success(child)
    model = keras.saving.load_model(tmp_path / "output/two_workers.keras")
    assert model.likelihood.stddev == pytest.approx(0.1, rel=0.3)
