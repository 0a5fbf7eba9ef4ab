"""Exports small SavedModels into a repository."""

import numpy as np

from support.models import write_model


def framework():
    """TensorFlow is slow to import, and only the backend imports it with its network look-ups turned off."""
    from inferfleet.workers.backends.tensorflow import tf

    return tf


def saved_model(repository, name, signatures, config=None, **tracked):
    """Each signature is a function and the TensorSpecs of its arguments. `tracked` are the variables and tables."""
    tf, folder = framework(), write_model(repository, name, config, {})
    root = tf.Module()
    for key, value in tracked.items():
        setattr(root, key, value)
    traced = {
        key: tf.function(function, autograph=False).get_concrete_function(*specs)
        for key, (function, *specs) in signatures.items()
    }
    tf.saved_model.save(root, str(folder / "1/model.savedmodel"), traced)
    return folder


def export_small(repository, name):
    """Returns a function from x to TensorFlow's own y."""
    tf, random = framework(), np.random.default_rng(0)
    weights = [tf.Variable(random.normal(0, 0.5, shape).astype("f4")) for shape in ((4, 16), (16, 16), (16, 4))]

    def forward(x):
        return {"y": tf.tanh(tf.nn.relu(x @ weights[0]) @ weights[1]) @ weights[2]}

    saved_model(repository, name, {"serving_default": (forward, tf.TensorSpec([None, 4], name="x"))}, weights=weights)
    return lambda x: forward(tf.constant(x))["y"].numpy()
