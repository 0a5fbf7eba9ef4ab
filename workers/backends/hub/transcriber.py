"""Speech to text with Whisper. A long recording is read in windows, each from where the last whole segment ended."""

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import orjson

from ....schemas.config.hub import AUDIO, SEGMENTS, TEXT
from ....schemas.config.model_config import Config
from ....schemas.errors import cancelled, invalid, quoted
from ....schemas.wire.arrays import Array
from ....schemas.wire.messages import Body, Parameters, Request
from ....schemas.wire.tensor import Tensor, join_strings, split_strings
from ...model.outcomes import Outcome, Result
from ..base import Backend, Context
from ..huggingface.libraries import torch, transformers
from .audio import decode_audio
from .describing import describe
from .loading import Source, checked_tokenizer

# The rules of Whisper's paper: a window that loops or is unlikely is tried again warmer, and a silent one is skipped.
# transformers compresses tokens and not text, so its ratio of 1.35 stands for the paper's 2.4.
# The paper goes on to 1, but speech that really repeats itself fails every try, and the last one is kept.
_TEMPERATURES = (0.0, 0.2, 0.4)
_THRESHOLDS = {"compression_ratio_threshold": 1.35, "logprob_threshold": -1.0, "no_speech_threshold": 0.6}
# 80 dB below the loudest.
_SILENCE = 1e-4


def log_mel(extractor: Any, samples: Array, piece_seconds: int = 300) -> Any:
    """Whisper's features, computed in pieces: at once, two hours would take 5 GB."""
    rate, hop, pieces = extractor.sampling_rate, extractor.hop_length, []
    options = {"sampling_rate": rate, "truncation": False, "return_tensors": "pt"}
    if len(samples) <= extractor.n_samples:
        return extractor(samples, padding="max_length", **options)["input_features"]
    for start in range(0, len(samples), piece_seconds * rate):
        # A frame's window reaches into its neighbours, so each piece has a second more on both sides.
        before = min(start, rate)
        wide = extractor(samples[start - before : start + (piece_seconds + 1) * rate], padding="longest", **options)
        pieces.append(wide["input_features"][..., before // hop :][..., : piece_seconds * rate // hop])
    features = torch.cat(pieces, dim=-1)
    # The extractor raises what is 80 dB below the loudest frame, which is 2 on its scale.
    return features.clamp_(min=float(features.max()) - 2)


class Transcriber(Backend):
    may_keep_state = False
    checks_requests = True

    def __init__(self, config: Config, context: Context) -> None:
        source = Source(config, context)
        with source.loading():
            self._model = source.model(transformers.WhisperForConditionalGeneration).to(source.device)
            self._processor = transformers.WhisperProcessor.from_pretrained(source.folder, **source.options)
            checked_tokenizer(self._processor.tokenizer)
        settings = self._model.generation_config
        self._is_multilingual = getattr(settings, "is_multilingual", False)
        self._codes = {token: name.strip("<|>") for name, token in getattr(settings, "lang_to_id", {}).items()}
        self._names = importlib.import_module("transformers.models.whisper.tokenization_whisper").LANGUAGES
        self._rate = self._processor.feature_extractor.sampling_rate
        # A batch would last as long as its longest recording.
        describe(config, [AUDIO], {TEXT: ("TYPE_STRING", 1), SEGMENTS: ("TYPE_STRING", 1)}, 1)

    def gather(self, requests: list[Request]) -> tuple[Request, Body, Array]:
        (request,) = requests
        options = self._options(request.parameters)
        return request, options, decode_audio(bytes(split_strings(request.inputs[0].data)[0]), self._rate)

    def _options(self, parameters: Parameters) -> Body:
        options: Body = {"temperature": _TEMPERATURES}
        if temperature := parameters.get("temperature"):
            if type(temperature) not in (int, float) or not 0.001 <= float(temperature) <= 1:
                raise invalid(f"'temperature' must be 0, or from 0.001 to 1, not {quoted(temperature)}")
            options["temperature"] = (float(temperature),)
        if language := parameters.get("language"):
            if str(language).lower() not in (self._codes.values() if self._is_multilingual else ["en"]):
                raise invalid(f"'language' must be a code that this model knows, such as 'en', not {quoted(language)}")
            options |= {"language": str(language).lower()} if self._is_multilingual else {}
        if prompt := parameters.get("prompt"):
            # The answer needs the other half of the positions.
            limit, text = self._model.config.max_target_positions // 2 - 1, str(prompt)
            if len(text) > 64 * limit or "<|" in text or len(ids := self._processor.get_prompt_ids(text, "pt")) > limit:
                raise invalid(f"'prompt' must have fewer than {limit} tokens, and none of Whisper's special ones")
            options["prompt_ids"] = ids.to(self._model.device)
        return options

    def run(self, batch: tuple[Request, Body, Array]) -> tuple[list[Body], Parameters]:
        request, options, samples = batch

        def stop_if_abandoned(_: Any) -> None:
            if request.is_abandoned:
                raise cancelled()

        features, duration = log_mel(self._processor.feature_extractor, samples), len(samples) / self._rate
        frames = max(1, len(samples) // self._processor.feature_extractor.hop_length)
        mask = (torch.arange(features.shape[-1]) < frames).int()[None]
        inputs = {"input_features": features.to(self._model.device), "attention_mask": mask.to(self._model.device)}
        # So that one recording always gets one text.
        torch.manual_seed(0)
        with torch.inference_mode():
            if self._is_multilingual:
                language = options.get("language") or self._detect_language(inputs["input_features"])
                options = options | {"language": language, "task": "transcribe"}
            generated = self._model.generate(
                **inputs,
                **options,
                **_THRESHOLDS,
                return_timestamps=True,
                return_segments=True,
                monitor_progress=stop_if_abandoned,
            )
        segments = [self._segment(found, duration) for found in generated["segments"][0]]
        facts = {"language": self._names[options.get("language", "en")], "duration": round(duration, 3)}
        return [segment for segment in segments if self._is_heard(segment, samples)], facts

    def _is_heard(self, segment: Body, samples: Array) -> bool:
        """Whisper makes up words, such as "you", where there is no sound at all."""
        # Its times can be a second or so off.
        start, end = (max(0, int(seconds * self._rate)) for seconds in (segment["start"] - 2, segment["end"] + 2))
        return bool(segment["text"].strip() and np.abs(samples[start:end]).max(initial=0) > _SILENCE)

    def _detect_language(self, features: Any) -> str:
        return self._codes[int(self._model.detect_language(features)[0])]

    def _segment(self, found: Body, duration: float) -> Body:
        start, end = (round(min(float(found[edge]), duration), 3) for edge in ("start", "end"))
        return {"start": start, "end": end, "text": self._processor.decode(found["tokens"], skip_special_tokens=True)}

    def scatter(self, produced: tuple[list[Body], Parameters], requests: list[Request]) -> Sequence[Outcome]:
        segments, facts = produced
        values = {TEXT: "".join(segment["text"] for segment in segments).strip(), SEGMENTS: orjson.dumps(segments)}
        return [Result([Tensor(n, "BYTES", (1, 1), join_strings([values[n]])) for n in requests[0].outputs], facts)]
