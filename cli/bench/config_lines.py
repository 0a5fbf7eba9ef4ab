"""Between a tuning's settings and the text of a config.pbtxt."""

from typing import Any

from google.protobuf import text_format

from ...schemas.config.model_config import Config
from ...schemas.config.pbtxt import config_schema, config_text
from .search import Setting


def setting_in(config: Config) -> Setting:
    window = config["dynamic_batching"]["max_queue_delay_microseconds"] if "dynamic_batching" in config else None
    return Setting(config["max_batch_size"], config["instance_group"][0]["count"], window)


def whole_config(written: bytes, setting: Setting) -> str:
    # The text format leaves a zero out, and batching would then be inferred.
    return text_format.MessageToString(_changed(written, setting)) + "max_batch_size: 0\n" * (
        not setting.max_batch_size
    )


def config_lines(written: bytes, setting: Setting) -> list[str]:
    """The config.pbtxt lines that replace a setting's fields. What else those held, such as a queue policy, is kept."""
    config = _changed(written, setting)

    def line(field: str, message: Any) -> str:
        return " ".join(filter(None, [field, "{", text_format.MessageToString(message, as_one_line=True), "}"]))

    lines = [f"max_batch_size: {config.max_batch_size}"] if config.max_batch_size else []
    lines += [line("dynamic_batching", config.dynamic_batching)] if config.HasField("dynamic_batching") else []
    return lines + [line("instance_group", group) for group in config.instance_group]


def _changed(written: bytes, setting: Setting) -> Any:
    config = text_format.Parse(config_text(written, "config.pbtxt"), config_schema()())
    if setting.max_batch_size != config.max_batch_size and config.HasField("dynamic_batching"):
        # They were chosen for another largest size.
        del config.dynamic_batching.preferred_batch_size[:]
    config.max_batch_size = setting.max_batch_size
    if setting.window_us is not None:
        config.dynamic_batching.max_queue_delay_microseconds = setting.window_us
    (config.instance_group[0] if config.instance_group else config.instance_group.add()).count = setting.instances
    return config
