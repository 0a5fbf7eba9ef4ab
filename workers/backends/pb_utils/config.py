"""A model's view of its configuration."""

import json

from ....schemas.config.model_config import Config, blank_batching

_NEEDED = ("name", "data_type", "dims")


class ModelConfig:
    """What `auto_complete_config` is given. It may add to the written configuration, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        # Triton's name for it, which some models reach for.
        self._model_config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (written := self._model_config["max_batch_size"]) > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {written}, but the model allows {max_batch_size}")
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise ValueError(f"config.pbtxt has {other}, but the model asks for dynamic batching")
        self._model_config.setdefault("dynamic_batching", blank_batching())

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        if unknown := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has only 'decoupled', not {sorted(unknown)}")
        policy = self._model_config.setdefault("model_transaction_policy", {})
        for field, value in transaction_policy_dict.items():
            if policy.setdefault(field, value) != value:
                raise ValueError(f"{field} is already {policy[field]}, and the model asks for {value}")

    def add_input(self, input: Config) -> None:
        self._add("input", input, (*_NEEDED, "optional"))

    def add_output(self, output: Config) -> None:
        self._add("output", output, _NEEDED)

    def _add(self, side: str, tensor: Config, allowed: tuple[str, ...]) -> None:
        if missing := _NEEDED - tensor.keys():
            raise ValueError(f"{side} {tensor} lacks {sorted(missing)}")
        if unknown := tensor.keys() - allowed:
            raise ValueError(f"{side} {tensor['name']!r} may have only {list(allowed)}, not {sorted(unknown)}")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        written = _named(self._model_config[side], tensor["name"])
        if written is None:
            self._model_config[side].append(tensor)
            return
        for field, value in tensor.items():
            if written.get(field, value) not in (value, "TYPE_INVALID", []):
                raise ValueError(f"{side} {tensor['name']!r} has {field} {written[field]}, but the model says {value}")
        written.update(tensor)


def _named(entries: list[Config], name: str) -> Config | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return model_config.get("model_transaction_policy", {}).get("decoupled", False)
