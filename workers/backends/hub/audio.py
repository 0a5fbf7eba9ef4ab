"""Decodes a recording with FFmpeg's libraries."""

import importlib
import io
from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np

from ....schemas.errors import invalid
from ....schemas.wire.arrays import Array

av: Any = importlib.import_module("av")

MOST_HOURS = 2
_LOWEST_RATE = 4000
# As where MP3 files were joined, or a file's end was cut. Each holds a few hundredths of a second.
_MOST_BAD_PACKETS = 32
# Other formats, such as playlists, would have FFmpeg open the files and URLs that a caller names in them.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,flac,mp3,aac,ogg,mov,matroska,mpeg,amr,asf",
    "protocol_whitelist": "none",
}


def decode_audio(data: bytes, rate: int) -> Array:
    """A recording's first audio track, as mono samples from -1 to 1."""
    resampler = av.AudioResampler("s16", "mono", rate)
    try:
        with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as recording:
            if not recording.streams.audio:
                raise invalid("the file has no audio track")
            # None flushes the resampler.
            frames = chain(_frames_of(recording), [None])
            pieces = [piece.to_ndarray()[0].copy() for frame in frames for piece in resampler.resample(frame)]
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise invalid(
            f"the file cannot be read as WAV, MP3, FLAC, Ogg, MP4, M4A, WebM, AAC or AIFF: {reason}"
        ) from None
    if not pieces:
        raise invalid("the recording is empty")
    samples = np.concatenate(pieces, dtype=np.float32)
    samples /= 32768
    return samples


def _frames_of(recording: Any) -> Iterator[Any]:
    seconds, bad_packets = 0.0, 0
    for packet in recording.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if (bad_packets := bad_packets + 1) > _MOST_BAD_PACKETS:
                raise invalid(f"the recording is damaged, at {seconds:.0f} s and perhaps earlier") from None
            continue
        for frame in frames:
            if frame.sample_rate < _LOWEST_RATE:
                raise invalid(f"the recording has {frame.sample_rate} samples a second, and needs {_LOWEST_RATE}")
            if (seconds := seconds + frame.samples / frame.sample_rate) > MOST_HOURS * 3600:
                raise invalid(f"the recording is longer than the limit of {MOST_HOURS} hours")
            yield frame
