"""What the tests of training share."""

import keras


def start_a_long_fit(model, x, y):
    """Runs two epochs of a fit that would be long enough for XLA."""

    def stop(epoch, logs):
        model.stop_training = epoch == 1

    stopper = keras.callbacks.LambdaCallback(on_epoch_end=stop)
    model.fit(x, y, epochs=10**4, callbacks=[stopper], verbose=0)
