"""Whisper served by its name, through OpenAI's client. flite speaks the recordings."""

import io
import re
import subprocess
import wave
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import openai
import pytest

from inferfleet.gateway.openai.transcriptions import Segment, subtitles
from inferfleet.schemas.errors import InferenceError
from support.hub_models import require_on_hub
from support.programs import installed

av = pytest.importorskip("av")

WHISPER = "openai/whisper-tiny"
SENTENCES = (Path(__file__).parents[2] / "examples/sentences.txt").read_text().splitlines()
SHORT, LONG = "Heavy rain is expected throughout the weekend.", " ".join(SENTENCES[:17])


@pytest.fixture(scope="module")
def speak(tmp_path_factory):
    def speak(text):
        file = tmp_path_factory.mktemp("speech") / "speech.wav"
        subprocess.run([installed("flite"), "-voice", "slt", "-t", text, "-o", file], check=True)
        return file.read_bytes()

    return speak


@pytest.fixture(scope="module")
def transcribe(shared_cluster):
    require_on_hub(WHISPER)
    shared_cluster.up("--model", WHISPER)
    url = f"http://127.0.0.1:{shared_cluster.http_port}/v1"
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
        yield lambda data, **fields: client.audio.transcriptions.create(**{"model": WHISPER, "file": data} | fields)


def words_of(text):
    return re.findall(r"[a-z]+", text.lower())


def converted(recording, container, codec):
    """In stereo, at 48 kHz."""
    with av.open(io.BytesIO(recording)) as source, av.open(file := io.BytesIO(), "w", container) as target:
        track = target.add_stream(codec, 48000, layout="stereo")
        for frame in [*source.decode(audio=0), None]:
            target.mux(track.encode(frame))
    return file.getvalue()


def silence(seconds, rate=16000):
    with wave.open(file := io.BytesIO(), "wb") as recording:
        recording.setparams((1, 2, rate, 0, "NONE", ""))
        recording.writeframes(bytes(2 * rate * seconds))
    return file.getvalue()


def test_a_recording_of_over_30_seconds_is_transcribed_whole(transcribe, speak):
    result = transcribe(speak(LONG), response_format="verbose_json")
    assert result.language == "english" and result.duration > 40
    assert SequenceMatcher(None, words_of(LONG), words_of(result.text)).ratio() > 0.75
    assert "violin" in words_of(result.text)[-4:] and result.segments[-1].end > result.duration - 2
    times = [time for segment in result.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and "".join(segment.text for segment in result.segments).strip() == result.text


@pytest.mark.parametrize(
    "kind", [("mp3", "mp3"), ("flac", "flac"), ("ogg", "libopus"), ("mp4", "aac"), ("webm", "libopus")], ids=str
)
def test_the_usual_audio_formats_give_the_same_words(transcribe, speak, kind):
    assert words_of(transcribe(converted(speak(SHORT), *kind), language="en").text) == words_of(SHORT)


def test_text_and_subtitles(transcribe, speak):
    recording, clock = speak(SHORT), r"00:00:00{0}000 --> 00:00:0\d{0}\d\d\d"
    assert transcribe(recording, response_format="text", prompt="The weather.", temperature=0.1) == SHORT + "\n"
    assert re.fullmatch(rf"1\n{clock.format(',')}\n{SHORT}\n\n", transcribe(recording, response_format="srt"))
    assert re.fullmatch(rf"WEBVTT\n\n{clock.format('[.]')}\n{SHORT}\n\n", transcribe(recording, response_format="vtt"))


def test_words_cannot_break_a_subtitle_file():
    segments = [Segment(3599.9996, 3661.5, " a\n\n<b> --> c")]
    assert subtitles(segments, is_vtt=False) == "1\n01:00:00,000 --> 01:01:01,500\na <b> → c\n\n"
    assert subtitles(segments, is_vtt=True) == "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na &lt;b&gt; --&gt; c\n\n"


def test_silence_has_no_words_also_in_a_large_upload(transcribe):
    assert transcribe(silence(25, 96000), language="en").text == ""


def test_mistakes_get_a_400_that_names_them(transcribe, shared_cluster):
    mistakes = {"language": "klingon", "prompt": "word " * 300, "temperature": 2, "response_format": "pdf"}
    for name, value in [*mistakes.items(), ("timestamp_granularities", ["word"]), ("stream", True), ("file", b"")]:
        with pytest.raises(openai.BadRequestError) as refusal:
            transcribe(silence(1), **{name: value})
        assert f"'{name}" in refusal.value.body["message"]
    for data, cause in ((b"words", "cannot be read as WAV"), (silence(0), "is empty")):
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(data)
    form = {"content-type": "multipart/form-data; boundary=b"}
    for body, headers, cause in (
        ({}, {}, "must be multipart"),
        ("--b\r\n", form, "ends before"),
        ("--b?", form, "ends before|not valid"),
    ):
        response = shared_cluster.request("POST", "/v1/audio/transcriptions", body, headers)
        assert response.status == 400 and re.search(cause, response.json["error"]["message"])


def test_joined_files_are_read_whole_and_a_damaged_one_is_refused(speak):
    from inferfleet.workers.backends.hub.audio import decode_audio

    mp3, flac = (converted(speak(LONG), kind, kind) for kind in ("mp3", "flac"))
    assert len(decode_audio(mp3 * 2, 16000)) == pytest.approx(2 * len(decode_audio(mp3, 16000)), abs=4000)
    assert len(decode_audio(flac[:-100], 16000)) == pytest.approx(len(decode_audio(flac, 16000)), abs=4000)
    damaged = bytearray(mp3)
    damaged[20_000::7] = bytes(len(damaged[20_000::7]))
    with pytest.raises(InferenceError, match="damaged, at"):
        decode_audio(bytes(damaged), 16000)
    with pytest.raises(InferenceError, match="has 10 samples a second"):
        decode_audio(silence(7000, 10), 16000)


@pytest.mark.parametrize("count", [480_001, 640_000, 640_077, 700_123])
def test_features_in_pieces_are_those_of_the_whole(count):
    from transformers import WhisperFeatureExtractor

    from inferfleet.workers.backends.hub.transcriber import log_mel

    samples = (np.random.default_rng(0).normal(size=count) * np.logspace(-7, -1, count)).astype(np.float32)
    extractor = WhisperFeatureExtractor()
    whole = extractor(samples, sampling_rate=16000, truncation=False, padding="longest", return_tensors="np")
    np.testing.assert_allclose(log_mel(extractor, samples, 10), whole["input_features"], atol=1e-4)


def test_a_playlist_opens_no_file_and_a_recording_has_a_limit(tmp_path, monkeypatch):
    from inferfleet.workers.backends.hub import audio

    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(silence(4))
    with pytest.raises(InferenceError, match="cannot be read"):
        audio.decode_audio(b"ffconcat version 1.0\nfile private.wav\n", 16000)
    monkeypatch.setattr(audio, "MOST_HOURS", 0.001)
    with pytest.raises(InferenceError, match="longer than the limit"):
        audio.decode_audio(silence(4), 16000)
