"""Online files of refined models: in each runtime, in the C++ program and on the page."""

import functools
import subprocess

import numpy as np
import pytest
from environments import ROOT, in_browser, program, python_with, run
from micro_program import built, compiler_options, outputs_in
from runners import LITERT, ask
from test_page import four_digits, houses, numbers

import tfsvi
from tests.export import streams
from tfsvi.sklearn import BayesianRegressor

ENVIRONMENTS = {
    "litert": ("litert", LITERT),
    "micro": ("micro", "tflite-micro"),
    "session_loader": ("tensorflow", "tensorflow-cpu==2.21.*"),
}
ROW = ["type_row", "1", "-1", "0.5"]
X = np.float32([ROW[1:]])


def online(kind):
    return streams.online(kind, refine=True)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def exported(kind, batch_size):
        path = tmp_path_factory.mktemp(kind) / "model.tflite"
        labels = {"classes": ["cat", "<b>dog", "fox"]} if kind == "classifier" else None
        return tfsvi.export.tflite(online(kind), path, batch_size=batch_size, labels=labels)

    return exported


@pytest.mark.parametrize("batch_size", [1, 3])
@pytest.mark.parametrize("kind", streams.KINDS)
@pytest.mark.parametrize("runtime", [*ENVIRONMENTS, "litert_js"])
def test_each_row_follows_python_for_1000_steps(runtime, kind, batch_size, exported, tmp_path):
    x, y = streams.batch_of_streams(kind, batch_size)
    steps, report = streams.steps_of(x, y), exported(kind, batch_size)
    if runtime == "litert_js":
        (found,) = in_browser(tmp_path, ["closed_loop", report.path, steps])
    else:
        arguments = streams.arguments_of(report)
        if runtime == "session_loader":
            arguments = [tfsvi.export.saved_model(online(kind), tmp_path / "1").path]
        python = python_with(*ENVIRONMENTS[runtime])
        found = ask([*python, ROOT / "tests/closed_loop.py", runtime, *arguments], steps)
    streams.assert_closed_loop(online(kind), x, y, *found)


def as_text(x, y):
    return " ".join(map(str, np.c_[x, y].ravel()))


@pytest.mark.parametrize("kind", streams.KINDS)
def test_the_program_keeps_its_state_from_run_to_run(kind, exported, tmp_path):
    (x, y), report, path = streams.stream(kind, 1), exported(kind, 1), tmp_path / "state"
    command, expected = [built(report), path], online(kind).replay(x, y)
    printed = run(command, as_text(x[:400], y[:400])) + run(command, as_text(x[400:], y[400:]))
    streams.assert_answers(outputs_in(printed, expected.keys() - {"next_state"}), expected)
    alarms = ["has drifted" in row for row in printed.strip().split("\n\n")]
    assert alarms == (expected["drift"] > 0.5).tolist()
    state = np.fromfile(path, "<f4")
    assert state == pytest.approx(expected["next_state"][0], rel=1e-3, abs=1e-3)

    def refusal(content, rows=as_text(x[:1], y[:1])):  # noqa: B008
        path.write_bytes(content)
        result = subprocess.run(command, input=rows, capture_output=True, text=True)
        assert (result.returncode, path.read_bytes()) == (1, content)
        return result.stderr

    for wrong in state[:-1], np.r_[state, 0], state + 1, np.r_[state[:-1], np.inf], state[:0]:
        assert "damaged or another model's" in refusal(wrong.astype("<f4").tobytes())
    assert "cut short" in refusal(state.tobytes(), "1 2 3")
    (tmp_path / "state.new").mkdir()  # where it would write
    assert "could not be saved" in refusal(state.tobytes())


def test_the_online_program_compiles_for_a_cortex_m55(exported):
    compiler = program("arm-none-eabi-g++", "Install Debian's `gcc-arm-none-eabi`.")
    options = compiler_options(exported("regression", 1))[1]
    run([compiler, "-c", "-mcpu=cortex-m55", "-mfloat-abi=hard", *options])
    assert options[-1].read_bytes()[18:20] == b"\x28\0"  # ELF's code for Arm


def after(kind, targets):
    """The state that these outcomes of `ROW` leave, and the row's answer from it."""
    state = online(kind).replay(X.repeat(len(targets), axis=0), targets)["next_state"]
    return state[0], online(kind).predict(X, state)


def stored(shown):
    (text,) = shown["stored"].values()
    return np.float64(text.split(","))


def test_a_typed_outcome_moves_the_band_until_it_is_reset(exported):
    title, outcome = "Calibrated 90% interval", ["enter", "True outcome", "14"]
    first, typed, learned, explored, _, reloaded, _, unread, _, drifted, reset = in_browser(
        exported("regression", 1).path.parent,
        *(ROW, outcome, ["click", "Learn", 3], ["slide", "features[1]", 1], ["reload"], ROW),
        *(["enter", "True outcome", "much"], ["click", "Learn"]),
        *(outcome, ["click", "Learn", 40], ["click", "Reset"]),
    )
    assert first["labels"] == [f"features[{at}]" for at in range(3)]
    assert (typed["figures"], typed["stored"]) == (first["figures"], {})
    state, outputs = after("regression", [14] * 3)
    assert stored(learned) == pytest.approx(state, rel=1e-3, abs=1e-3)
    assert numbers(learned["figures"][title]) == four_digits([outputs["lower"], outputs["upper"]])
    assert outputs["mean"] > numbers(first["figures"]["Mean"])[0] + 0.5
    assert ("As exported" in first["legend"], "As exported" in learned["legend"]) == (False, True)
    assert explored["stored"] == unread["stored"] == learned["stored"]
    assert reloaded["figures"] == learned["figures"]
    assert "Nothing was learned" in unread["message"]
    for shown, count in (learned, 3), (drifted, 43):
        drift = after("regression", [14] * count)[1]["drift"]
        assert numbers(shown["figures"]["Drift"]) == pytest.approx(drift, abs=0.006)
        assert ("has drifted" in shown["warning"]) == (count == 43)
    assert (reset["figures"], reset["stored"]) == (first["figures"], {})


def test_a_picked_class_is_learned_and_each_model_has_its_own_state(exported):
    _, _, learned, other, both = in_browser(
        exported("classifier", 1).path.parent,
        *(ROW, ["fill_row", {"True class": "<b>dog"}], ["click", "Learn", 5]),
        *(["choose", exported("regression", 3).path], ["click", "Learn"]),
    )
    shares = 100 * after("classifier", [1] * 5)[1]["probabilities"][0]
    shown = [numbers(dict(learned["classes"])[name])[0] for name in ("cat", "<b>dog", "fox")]
    assert shown == pytest.approx(shares, abs=0.06)
    assert shares[1] > 100 * online("classifier").predict(X)["probabilities"][0, 1] + 5
    assert "is as exported" in other["memory"]
    assert learned["stored"].items() < both["stored"].items()


def test_a_damaged_state_is_refused_and_stays_until_it_is_reset(exported):
    state, _ = after("regression", [14])
    wrong = state[:-1], state + 1, np.r_[state[:-1], np.nan]
    items = [{f"tfsvi-state-{state[0]:.0f}": ",".join(map(str, each))} for each in wrong]
    steps = [step for each in items for step in (["reload", each], ["click", "Learn"])]
    *refusals, reset = in_browser(exported("regression", 1).path.parent, *steps, ["click", "Reset"])
    for at, shown in enumerate(refusals):
        assert "damaged or another model's" in shown["warning"]
        assert (shown["figures"], shown["stored"]) == ({}, items[at // 2])
    assert ("Mean" in reset["figures"], reset["stored"], reset["message"]) == (True, {}, "")


@pytest.mark.parametrize("size", [(1280, 800), (360, 640)])
def test_an_estimator_learns_on_the_page(size, tmp_path):
    frame, price = houses()
    regressor = BayesianRegressor(random_state=0, steps=500).fit(frame[:300], price[:300])
    drifting = price[300:] + 2e5 * np.sin(np.arange(300) / 30)
    predictor = tfsvi.OnlinePredictor(regressor, frame[300:], drifting)
    tfsvi.export.tflite(predictor, tmp_path / "model.tflite")
    row = frame[1:2].astype(str).iloc[0].to_dict()
    *_, shown, _ = in_browser(
        tmp_path,
        *(["resize", *size], ["fill_row", row], ["enter", "Age", row["Age"]]),
        *(["enter", "True Price", "3100000"], ["press", "Enter"], ["press", "Enter"]),
        ["screenshot", tmp_path / "page.png"],
    )
    means = predictor.replay(frame.iloc[[1] * 3], [3.1e6] * 3)["mean"]
    assert numbers(shown["figures"]["Mean of Price"]) == four_digits(means[2])
    assert (shown["labels"], shown["overflows"], shown["focusInView"]) == (list(frame), False, True)
