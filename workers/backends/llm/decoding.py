"""How an answer is decoded: what its request says, and otherwise what the checkpoint's generation_config.json does."""

from dataclasses import dataclass, fields, replace

from ....schemas.errors import InferenceError, LoadError, quoted
from ....schemas.wire.messages import Body
from ....schemas.wire.sampling import Sampling, parse_sampling

SWITCH = "use_generation_config"
# By their names in the file.
_HONOURED = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
}
# These change the answer of transformers or vLLM, unless they are null or have this value.
_UNSUPPORTED = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **{name: [] for name in ("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias")},
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints")),
    **dict.fromkeys(("top_h", "dola_layers", "exponential_decay_length_penalty", "watermarking_config")),
    "token_healing": False,
    "skip_special_tokens": True,
}


@dataclass(frozen=True)
class Decoding:
    """The fields of `Sampling` that choose tokens and end the answer, with none left open."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None

    def updated(self, sampling: Sampling) -> "Decoding":
        """A copy with every value that `sampling` gives in place of its own."""
        given = {field.name: getattr(sampling, field.name) for field in fields(self)}
        return replace(self, **{name: value for name, value in given.items() if value is not None})


def read_defaults(settings: Body, file: str) -> Decoding:
    """The defaults that a checkpoint's file sets. Raises LoadError for one that cannot be honoured."""

    def refusal(problem: str) -> LoadError:
        return LoadError(f"{file}: {problem}; change the file, or set the parameter {SWITCH} to false")

    for name, neutral in _UNSUPPORTED.items():
        if settings.get(name) not in (None, neutral):
            raise refusal(f"the llm backend cannot honour '{name}' of {quoted(settings[name])}")
    defaults = Decoding()
    for name, ours in _HONOURED.items():
        try:
            defaults = defaults.updated(parse_sampling({ours: settings.get(name)}))
        except InferenceError as error:
            raise refusal(error.message.replace(ours, name, 1)) from None
    if (samples := settings.get("do_sample")) is not None and type(samples) is not bool:
        raise refusal(f"'do_sample' must be true or false, not {quoted(samples)}")
    return replace(defaults, temperature=0) if samples is False else defaults
