"""A model's view of its configuration."""

import json

from ....schemas.config import Config, blank_batching, blank_tensor


class ModelConfig:
    """What `auto_complete_config` is given. It may add to the written configuration, but not contradict it."""

    def __init__(self, model_config: str) -> None:
        self._config: Config = json.loads(model_config)

    def as_dict(self) -> Config:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        written = self._config["max_batch_size"]
        if written > max_batch_size:
            raise ValueError(f"config.pbtxt has max_batch_size {written}, but the model allows {max_batch_size}")
        self._config["max_batch_size"] = written or max_batch_size

    def set_dynamic_batching(self) -> None:
        if "sequence_batching" in self._config:
            raise ValueError("config.pbtxt has sequence_batching, but the model asks for dynamic batching")
        self._config.setdefault("dynamic_batching", blank_batching())

    def set_model_transaction_policy(self, transaction_policy_dict: Config) -> None:
        self._config["model_transaction_policy"] = transaction_policy_dict

    def add_input(self, input: Config) -> None:
        self._add("input", input)

    def add_output(self, output: Config) -> None:
        self._add("output", output)

    def _add(self, side: str, tensor: Config) -> None:
        if missing := {"name", "data_type", "dims"} - tensor.keys():
            raise ValueError(f"{side} {tensor} lacks {sorted(missing)}")
        tensor = {**tensor, "dims": list(tensor["dims"])}
        written = _named(self._config[side], tensor["name"])
        if written is None:
            self._config[side].append(blank_tensor(side, tensor["name"]) | tensor)
            return
        for field, unset in (("data_type", "TYPE_INVALID"), ("dims", [])):
            if written[field] not in (unset, tensor[field]):
                raise ValueError(f"{side} {tensor['name']!r} has {field} {written[field]}, not {tensor[field]}")
        written.update(tensor)


def _named(entries: list[Config], name: str) -> Config | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("input", []), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _named(model_config.get("output", []), name)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return model_config.get("model_transaction_policy", {}).get("decoupled", False)
