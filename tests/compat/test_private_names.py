"""The private names of Keras, tf-keras and TFP that tfsvi leans on."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tf_keras

from tests.helpers import Subclassed, assert_same, compiled, eager, mlp, regression_data, run_python
from tfsvi._compat import private_keras, private_tfp
from tfsvi._compat.twin import twins_of


@pytest.mark.slow
def test_importing_needs_no_flag_and_raises_no_warning():
    code = """
        import os, warnings
        import keras, tensorflow_probability as tfp
        tfp.layers.DenseFlipout
        flags = dict(os.environ)
        warnings.simplefilter("error")
        import tfsvi
        print(dict(os.environ) == flags, keras.__version__[0])
    """
    assert run_python(code).split() == ["True", "3"]


def test_the_graph_of_a_model_and_its_calls():
    network = mlp()
    graph = private_keras.graph_of(network)
    calls = list(private_keras.calls_in_order(graph))
    assert [call.operation for call in calls] == network.layers
    assert calls[1].args[0] is calls[0].outputs[0]
    assert {*private_keras.all_layers(keras.Sequential([network]))} >= {*network.layers}
    assert private_keras.adapted_inputs(graph, np.zeros((2, 3)))[0].dtype == tf.float32
    assert private_keras.graph_of(Subclassed()) is None


def test_what_a_copy_of_a_model_needs():
    x, frozen = keras.Input((3,), name="x"), keras.layers.BatchNormalization(trainable=False)
    y = keras.ops.softmax(
        keras.ops.sigmoid(keras.ops.squeeze(keras.ops.expand_dims(frozen(x), 1), 1))
    )
    graph = keras.Model({"x": x}, y)
    assert private_keras.ends_of(graph) == ({"x": x}, y)
    kinds = [type(call.operation) for call in private_keras.calls_in_order(graph)]
    assert set(kinds[1:3]) < set(private_keras.RESHAPES)
    assert kinds[3:] == [private_keras.Sigmoid, private_keras.Softmax]
    assert [each.name for each in private_keras.learned_variables(graph)] == ["gamma", "beta"]
    parts = private_keras.lambda_parts(keras.layers.Lambda(abs, (3,)))
    assert parts == {"function": abs, "mask": None, "arguments": {}, "output_shape": (3,)}


def test_masks():
    embedded = keras.layers.Embedding(2, 1, mask_zero=True)(np.array([[1, 0]]))
    assert_same(private_keras.get_mask(embedded), [[True, False]])
    private_keras.set_mask(embedded, None)
    assert private_keras.get_mask(embedded) is None


def test_xla_support():
    network = mlp()
    assert private_keras.supports_xla(network)
    network.layers[0].supports_jit = False
    assert not private_keras.supports_xla(network)


def test_profiling(tmp_path):
    boards = [keras.callbacks.TensorBoard(tmp_path, profile_batch=batch) for batch in (0, 2)]
    assert [private_keras.is_profiling(board) for board in boards] == [False, True]


def test_the_files_of_a_backup(tmp_path):
    backup = keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)
    backup.set_model(compiled())
    backup.on_epoch_end(0)
    weights, epoch_note = private_keras.backup_files(backup)
    assert weights.endswith(".weights.h5")
    assert {weights, epoch_note} == set(map(str, tmp_path.iterdir()))


def test_replacing_a_variable():
    variable = keras.Variable([1.0, 2.0])
    old = variable.value
    private_keras.replace_with_local_zeros(variable)
    variable.assign_add([3.0, 3.0])
    assert_same([variable.numpy(), old.numpy()], [[3.0, 3.0], [1.0, 2.0]])


@pytest.mark.slow
def test_backup_and_restore_resumes_at_its_epoch(tmp_path):
    def fit(*callbacks):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        model = eager()
        model.optimizer.build(model.trainable_weights)
        return model.fit(*regression_data(), epochs=4, verbose=0, callbacks=[backup, *callbacks])

    with pytest.raises(ZeroDivisionError):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch)))
    assert fit().epoch == [2, 3]


def test_our_flipout_is_the_stock_one_given_its_signs(monkeypatch):
    random = np.random.default_rng(0)
    x, mean, eps = (random.normal(size=shape).astype("f") for shape in [(5, 4), (4, 3), (4, 3)])
    signs = [np.sign(random.normal(size=(5, width))).astype("f") for width in (4, 3)]
    options = {
        "kernel_posterior_fn": lambda *_: tfp.distributions.Independent(
            tfp.distributions.Normal(mean, 0.5), 2
        ),
        "kernel_posterior_tensor_fn": lambda q: q.mean() + q.stddev() * eps,
        "kernel_prior_fn": None,
        "bias_posterior_fn": None,
    }
    ours = private_tfp.FlipoutWithSigns(3, signs=signs, **options)(x)
    supply = iter(signs)
    monkeypatch.setattr(
        "tensorflow_probability.python.random.rademacher", lambda *_, **__: next(supply)
    )
    assert_same(ours, tfp.layers.DenseFlipout(3, **options)(x))


def test_the_nodes_of_a_keras_2_model():
    inputs, layers = tf_keras.Input((3,)), [tf_keras.layers.ReLU(), tf_keras.layers.ELU()]
    model = tf_keras.Model(inputs, layers[1](layers[0](inputs)))
    assert [call.operation for call in private_tfp.calls_in_order(model)] == layers
    assert private_tfp.is_functional(model)
    assert not private_tfp.is_functional(tf_keras.Model())


def test_control_flow_graphs():
    seen = []

    def note():
        seen.append(private_tfp.is_control_flow(tf.compat.v1.get_default_graph()))
        return 0

    tf.function(lambda flag: note() + tf.cond(flag, note, note))(tf.constant(True))
    assert seen == [False, True, True]


def test_vectorized_maps():
    seen = []

    def note(x):
        seen.append(private_tfp.is_vectorizing())
        return x

    tf.function(lambda x: note(x) + tf.vectorized_map(note, x))(tf.zeros(2))
    assert seen == [False, True]


def test_argument_names():
    assert private_tfp.argument_name("2nd (cm)") == "arg_2nd__cm_"


def test_unchecked_calls():
    offset, x = tf.Variable(2.0), tf.constant(3.0)
    function = tf.function(lambda x: {"sum": x + offset}).get_concrete_function(x)
    assert private_tfp.call_unchecked(function, [x]) == {"sum": 5.0}


@pytest.mark.slow
def test_a_twin_shares_variables_and_nothing_else():
    inputs, scale, inner = keras.Input((3,)), keras.layers.Rescaling(2.0), Subclassed()
    network = keras.Sequential([keras.Input((3,)), keras.Model(inputs, scale(inputs))])
    twins, x = twins_of(network), np.ones((1, 3))
    scale.scale = 5.0
    assert_same([twins[network](x), network(x)], [2 * x, 5 * x])
    config = keras.saving.serialize_keras_object(twins[network])
    assert_same(keras.saving.deserialize_keras_object(config)(x), 2 * x)
    inner(x)
    vars(inner)["plain"] = {"layers": [inner.dropout]}
    twins = twins_of(inner)
    assert twins[inner].plain["layers"][0] is twins[inner.plain["layers"][0]]
    assert twins[inner].last.kernel_mean is inner.last.kernel_mean


def test_exclusions_from_weight_decay_reach_a_built_inner_optimizer():
    variables, inner = (
        [keras.Variable([1.0]), keras.Variable([1.0])],
        keras.optimizers.SGD(1.0, weight_decay=0.5),
    )
    optimizer = keras.optimizers.LossScaleOptimizer(inner)
    optimizer.build(variables)
    assert private_keras.inner_optimizers(optimizer) == [inner]
    private_keras.exclude_from_weight_decay(optimizer, variables[:1])
    optimizer.apply([tf.zeros(1)] * 2, variables)
    assert_same(variables, [[1.0], [0.5]])


def test_moving_averages():
    variable, optimizer = keras.Variable([1.0]), keras.optimizers.SGD(1.0, use_ema=True)
    optimizer.apply([tf.ones(1) / 4], [variable])
    assert_same(private_keras.moving_averages(optimizer)[id(variable)], [0.75])


def test_a_preloaded_vocabulary_outlasts_keras_own(tmp_path):
    (lookup,) = private_keras.lookups_in(keras.layers.TextVectorization())
    (tmp_path / "vocabulary.txt").write_text("other")
    private_keras.preload_vocabulary(lookup, ["a\nb"])
    for expected in ("a\nb", "other"):  # once
        lookup.load_assets(tmp_path)
        assert lookup.get_vocabulary(include_special_tokens=False) == [expected]


def test_full_parameters():
    assert private_tfp.with_full_parameters(
        tfp.distributions.Normal(tf.zeros(3), 1.0)
    ).scale.shape == [3]
