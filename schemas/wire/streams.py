"""What a caller answers to a chunk that asks for an acknowledgement, and why streams end early."""

from ..errors import Code, InferenceError

# Anything else means that the chunk has been read.
STILL_READING, NOT_WANTED = b"wait", b"stop"
WAS_CUT = "was cut: its instance died, or a connection to NATS was lost"


def stream_cut(model: str) -> InferenceError:
    return InferenceError(Code.UNAVAILABLE, f"the stream of model '{model}' {WAS_CUT}")


def needs_a_stream(model: str) -> InferenceError:
    message = f"model '{model}' has a decoupled transaction policy, so its answers must be read as a stream"
    return InferenceError(Code.UNIMPLEMENTED, message)
