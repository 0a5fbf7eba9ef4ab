"""Decodes a recording with FFmpeg's libraries."""

import importlib
import io
from typing import Any

import numpy as np

from ....schemas.errors import InferenceError, invalid
from ....schemas.wire.arrays import Array

av: Any = importlib.import_module("av")

MOST_HOURS = 2
# Other formats, such as playlists, would have FFmpeg open the files and URLs that a caller names in them.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,flac,mp3,aac,ogg,mov,matroska,mpeg,amr,asf",
    "protocol_whitelist": "none",
}


def decode_audio(data: bytes, rate: int) -> Array:
    """A recording's first audio track, as mono samples from -1 to 1."""
    most = MOST_HOURS * 3600 * rate
    resampler, pieces, count = av.AudioResampler("s16", "mono", rate), list[Array](), 0
    try:
        with av.open(io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore") as recording:
            if not recording.streams.audio:
                raise invalid("the file has no audio track")
            for frame in recording.decode(audio=0):
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray()[0])
                    if (count := count + resampled.samples) > most:
                        raise _too_long()
            pieces += [frame.to_ndarray()[0] for frame in resampler.resample(None)]
    except (av.FFmpegError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise invalid(f"the file cannot be read as WAV, MP3, FLAC, Ogg, MP4, M4A or WebM: {reason}") from None
    if not pieces:
        raise invalid("the recording is empty")
    return np.concatenate(pieces) / np.float32(32768)


def _too_long() -> InferenceError:
    return invalid(f"the recording is longer than the limit of {MOST_HOURS} hours")
