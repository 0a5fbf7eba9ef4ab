"""Trains small tree models, and writes them into a repository. The libraries are imported only when they are used."""

import numpy as np

from support.models import write_model

FILES = {"xgboost": "xgboost.json", "lightgbm": "model.txt"}
MODEL_TYPES = {"xgboost": "xgboost_json", "lightgbm": "lightgbm"}


def rows(count, seed=0):
    """Four features. The first is sometimes missing, and the last is one of six categories."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 4)).astype(np.float32)
    x[random.random(count) < 0.2, 0] = np.nan
    x[:, 3] = random.integers(6, size=count)
    return x


class Trained:
    """`labels` turns a number for each row into what is learnt."""

    def __init__(self, library, labels=lambda y: y, categorical=False, **parameters):
        self.library, self.filename = library, FILES[library]
        x = rows(400)
        y = labels(np.nan_to_num(x[:, 0], nan=2) + x[:, 1] * x[:, 2] + np.where(np.isin(x[:, 3], (1, 4)), 1, -1))
        if library == "xgboost":
            import xgboost

            types = ["q", "q", "q", "c" if categorical else "q"]
            options = {"feature_names": list("abcd"), "feature_types": types, "enable_categorical": True, "nthread": 1}
            self._matrix = lambda x, y=None: xgboost.DMatrix(x, y, **options)
            self.booster = xgboost.train({"nthread": 1, "max_depth": 4, **parameters}, self._matrix(x, y), 8)
            self.data = bytes(self.booster.save_raw("json"))
        else:
            import lightgbm

            settings = {"num_threads": 1, "verbose": -1, "learning_rate": 0.3, "min_data_per_group": 5, **parameters}
            self.booster = lightgbm.train(settings, lightgbm.Dataset(x, y, categorical_feature=[3] * categorical), 8)
            self.data = self.booster.model_to_string().encode()

    def predict(self, x, explain=False):
        if self.library == "xgboost":
            return self.booster.predict(self._matrix(x), pred_contribs=explain)
        return self.booster.predict(x, pred_contrib=explain, num_threads=1)


def fil_config(dims="1", more="", **parameters):
    """Without `dims`, the tensors are left out."""
    tensors = f"""
        max_batch_size: 256
        input {{ name: "input__0" data_type: TYPE_FP32 dims: [ 4 ] }}
        output {{ name: "output__0" data_type: TYPE_FP32 dims: [ {dims} ] }}
        dynamic_batching {{}}
    """
    settings = [f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}' for key, text in parameters.items()]
    return "\n".join(['backend: "fil"', tensors if dims else "", more, *settings])


def export_small(repository, name, library):
    """A regressor from `input__0`, [n, 4], to `output__0`, [n]. Returns the library's own prediction, also [n]."""
    model = Trained(library)
    config = fil_config(model_type=MODEL_TYPES[library], is_classifier="false")
    write_model(repository, name, config, {model.filename: model.data})
    return model.predict
