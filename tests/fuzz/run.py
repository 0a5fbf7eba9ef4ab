"""Runs each target under atheris, in a process of its own. Inputs that break one are kept in findings/<target>/."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fuzz.mutations import mutated, with_another_token

FINDINGS = Path(__file__).with_name("findings")
_WORDS = "inputs outputs parameters binary_data_size shared_memory_region classification priority sequence_id ticket"
_WORDS += " BOOL UINT64 FP16 BF16 BYTES NaN Infinity null true 1e999 18446744073709551616 [] {} [[ ]]"


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["inferfleet", "fuzz"]):
        from fuzz.targets import TARGETS

    found = FINDINGS / name
    found.mkdir(parents=True, exist_ok=True)
    corpus = Path("corpus")
    corpus.mkdir()
    for number, seed in enumerate(TARGETS[name].seeds):
        (corpus / str(number)).write_bytes(seed)
    Path("words").write_text("".join(f'"{word}"\n' for word in _WORDS.split()) + '"\\\\ud800"\n')
    flags = {"max_total_time": seconds, "max_len": 4096, "timeout": 10, "malloc_limit_mb": 64, "dict": "words"}
    flags |= {"artifact_prefix": f"{found}/", "verbosity": 0, "print_final_stats": 1}

    def mutate(data, most_bytes, seed):
        dice = random.Random(seed)
        changed = (mutated(data, dice) or with_another_token(data, dice)) if seed % 2 else None
        return changed if changed and len(changed) <= most_bytes else atheris.Mutate(data, most_bytes)

    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, TARGETS[name], custom_mutator=mutate)
    atheris.Fuzz()


def passes(name, seconds):
    with tempfile.TemporaryDirectory() as folder:
        command = ["nice", sys.executable, "-m", "fuzz.run", "--child", f"--seconds={seconds}", name]
        path = os.pathsep.join([str(FINDINGS.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
        environment = {**os.environ, "PYTHONPATH": path}
        run = subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = run.stdout.decode(errors="replace")
    if run.returncode:
        print(f"{name} FAILED\n{output[-3000:]}", flush=True)
    else:
        print(f"{name}: {int(output.partition('number_of_executed_units:')[2].split()[0]):,} inputs", flush=True)
    return not run.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help="all by default")
    parser.add_argument("--seconds", type=int, default=30, help="for each target")
    parser.add_argument("--processes", type=int, default=os.cpu_count(), help="targets at once; one a core by default")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        fuzz(options.targets[0], options.seconds)
    from fuzz.targets import TARGETS

    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"{', '.join(unknown)}: the targets are {', '.join(TARGETS)}")
    with ThreadPoolExecutor(options.processes) as pool:
        results = list(pool.map(lambda name: passes(name, options.seconds), options.targets or TARGETS))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
