"""Makes up recordings of a motor's vibration. No real machine was measured."""

import numpy as np

CONDITIONS = ["healthy", "unbalanced", "misaligned", "worn bearing"]
SAMPLE_RATE = 1024


def record(count, seed):
    """Returns a second of vibration for each of `count` motors, and the index of each one's condition."""
    random = np.random.default_rng(seed)
    conditions = np.arange(count) % len(CONDITIONS)
    seconds = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    turns = random.uniform(24, 30, (count, 1)) * seconds + random.random((count, 1))

    def strength(fault):
        """Every motor has a little of every fault."""
        has_it = conditions == CONDITIONS.index(fault)
        return np.where(has_it, random.uniform(0.35, 1, count), random.uniform(0, 0.4, count))[:, None]

    vibration = random.normal(0, 0.3, turns.shape)
    vibration += strength("unbalanced") * np.sin(2 * np.pi * turns)
    vibration += strength("misaligned") * np.sin(4 * np.pi * turns)
    # The balls strike a pit 3.6 times in a turn, and each strike rings briefly.
    vibration += strength("worn bearing") * 4 * np.exp(-6 * (3.6 * turns % 1)) * np.sin(2 * np.pi * 320 * seconds)
    return np.float32(vibration), conditions
