"""Which instances a worker runs for a model, on which device, and with how many threads."""

from typing import NamedTuple

from ..schemas.config.formats import Devices, devices_of
from ..schemas.config.model_config import Config, is_ensemble


class Slot(NamedTuple):
    name: str
    # "CPU", "GPU" or "MODEL", as a Python model is told it.
    kind: str
    device: int = 0
    may_use_cpu: bool = True
    # What else its instance group says of each instance, such as its `rate_limiter`.
    settings: Config = {}  # noqa: RUF012


class Placement(NamedTuple):
    slots: list[Slot]
    # What this worker does about GPUs that the model asks for and it lacks.
    warning: str = ""
    # For callers, where there are no slots.
    reason: str = ""


def place(config: Config, gpu_count: int, cpu_fallback: bool) -> Placement:
    devices = Devices.CPU if is_ensemble(config) else devices_of(config)
    falls_back = cpu_fallback and devices is not Devices.GPU
    slots: list[Slot] = []
    # Of the groups that insist on a GPU: the `gpus` of each that has none here, and every number that is missing.
    unmet: list[list[int]] = []
    missing: set[int] = set()
    for group in config["instance_group"]:
        kind = {Devices.CPU: "KIND_CPU", Devices.GPU: "KIND_GPU"}.get(devices, group["kind"])
        present = [device for device in group["gpus"] or range(gpu_count) if device < gpu_count]
        if kind == "KIND_GPU":
            missing |= set(group["gpus"]) - set(present)
        if kind in ("KIND_GPU", "KIND_AUTO") and present:
            targets = [("GPU", device) for device in present]
        elif kind == "KIND_GPU":
            unmet.append(group["gpus"])
            targets = [("CPU", 0)] if falls_back else []
        else:
            targets = [("MODEL" if kind == "KIND_MODEL" else "CPU", 0)]
        settings = {name: value for name, value in group.items() if name not in ("name", "count", "gpus")}
        settings["kind"] = ("KIND_GPU" if present else "KIND_CPU") if kind == "KIND_AUTO" else kind
        for index, (target, device) in enumerate(targets * group["count"]):
            may_use_cpu = falls_back or kind != "KIND_GPU"
            slots.append(Slot(f"{group['name']}_{index}", target, device, may_use_cpu, settings))
    if not unmet and not missing:
        return Placement(slots)

    needed = f"GPU {' or '.join(map(str, sorted(missing)))}" if all(unmet) else "a GPU"
    if not unmet:
        outcome = "using the others"
    elif falls_back:
        outcome = "running it on the CPU"
    elif slots:
        outcome = "running only its other instance groups"
    else:
        outcome = "not running it" if devices is Devices.GPU else "not running it without --cpu-fallback"
    asker = f"{config['default_model_filename']} needs" if devices is Devices.GPU else "KIND_GPU asks for"
    reason = "" if slots else f"it needs {needed}, which no worker that may run it has"
    return Placement(slots, f"{asker} {needed}, which is not here; {outcome}", reason)


def match_slots(running: list[Slot], wanted: list[Slot]) -> tuple[list[int], list[Slot]]:
    """Returns the positions of the running instances that can stay, and the slots that still need one.

    An instance can take a slot that differs from its own only in name. Earlier ones have the first choice.
    """
    kept, missing = list[int](), list(wanted)
    for position, own in enumerate(running):
        if alike := [slot for slot in missing if slot._replace(name=own.name) == own]:
            # Its own if that is there, so that no new instance gets the same name.
            missing.remove(own if own in alike else alike[-1])
            kept.append(position)
    return kept, missing


def threads_each(cores: int, instances: int) -> int:
    return max(1, cores // max(1, instances))


def threads_beside(cores: int, others: float) -> int:
    """An instance's share of the cores, where `others` adds up the shares of the time in which the others want one."""
    return threads_each(cores, 1 + int(others + 0.7))
