"""Compiles callers' grammars in a process of their own first.

llguidance's limits cover neither its stack nor its time: a long chain of `$ref` ends the process that compiles it, and
many `patternProperties` take minutes. This file is also that process's program, so it imports nothing of ours.
"""

import importlib
import json
import resource
import signal
import subprocess
import sys

_CPU_SECONDS = 3
# An eighth of a thread's usual stack, so that what passes here has room to spare.
_STACK_BYTES = 1 << 20


def problems_in(grammars: list[str]) -> list[str]:
    """For each grammar, why it cannot be compiled, or "". Raises ValueError if together they are too much."""
    done = subprocess.run([sys.executable, "-P", __file__], input=json.dumps(grammars).encode(), capture_output=True)
    if done.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it takes over {_CPU_SECONDS} s to compile")
    if done.returncode < 0:
        raise ValueError("it is too large, or nested too deep")
    if done.returncode:
        raise RuntimeError(f"the grammar's compiler failed: {done.stderr.decode(errors='replace')[-300:]}")
    return json.loads(done.stdout)


def _main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, _STACK_BYTES))
    llguidance = importlib.import_module("llguidance")
    tokenizer, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(verbose_errors=False)
    problems = []
    for grammar in json.load(sys.stdin):
        matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        problems.append(matcher.get_error())
    print(json.dumps(problems))


if __name__ == "__main__":
    _main()
