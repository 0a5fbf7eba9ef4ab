"""Every way of leaving, streaming or not, in every state, on the real engine; and the detector's positive control.

The engine is slowed and watched by support/llm/orphan_site, which also keeps the detector out of the grid.
"""

import asyncio
import itertools
import time

import pytest

from support.llm.orphan_callers import Order
from support.llm.orphan_grid import SETTLE_SECONDS, STALL_SECONDS, Scene, start_fleet, until
from support.observability.ailments import findings_of
from support.waiting import PATIENCE, wait_until

# A stall shows at the next chunk that asks to be acknowledged, which is up to a second later.
BOUNDS = {"close": 1, "timeout": 1, "kill": 5, "freeze": 5, "vanish": 5, "stall": 1 + STALL_SECONDS + 1}
WAYS = ["close_http", "close_python", "close_plain", "timeout_http", "timeout_python", "timeout_plain"]
WAYS += ["kill_http", "kill_python", "kill_plain", "kill_gateway", "freeze_python", "freeze_gateway", "vanish_http"]
STATES = ["queued", "prefill", "decoding", "preempted"]
GRID = list(itertools.product(WAYS, [False, True], STATES))
# Only a reader that has been sent something can stall.
GRID += [(f"stall_{route}", True, "decoding") for route in ("http", "python", "plain")]
GRID += [("stall_plain", True, "preempted")]
CROWD = {"kill_python": 300, "kill_plain": 100}
# Enough to bring requests into their states on a loaded machine.
TIMEOUTS = {"queued": 4, "prefill": 2, "decoding": 4, "preempted": 18}


def name_of(cell):
    way, stream, state = cell
    return f"{way}-{'streamed' if stream else 'whole'}-{state}"


def send(scene, way, model, cell, **options):
    timeout = {"timeout": TIMEOUTS[cell[2]]} if way.act == "timeout" else {}
    return scene.send(way, Order(model, name_of(cell), stream=cell[1], **timeout, **options))


@pytest.fixture(scope="module")
def fleet(shared_cluster):
    start_fleet(shared_cluster)
    return shared_cluster


async def all_at_once(scene):
    """One model decodes. In the other, `old` has pushed the rest out, and `large` keeps them out and the queue shut."""
    full, windowed = scene.cluster.engines.values()
    names = sorted({way for way, _, _ in GRID})
    ways = dict(zip(names, await asyncio.gather(*map(scene.way, names)), strict=True))

    def send_all(engine, state, is_wanted=lambda way: True):
        return [send(scene, ways[c[0]], engine.model, c) for c in GRID if c[2] == state and is_wanted(c[0])]

    async def are_started(engine, *orders):
        await until(lambda: {order.name for order in orders} <= set(engine.started()))

    neighbours = {}

    def add_neighbour(route, order):
        neighbours[order.name] = order.max_tokens, scene.call(scene.caller(route), order)
        return order

    full.gate.touch()
    await are_started(full, add_neighbour("plain", Order("full", "old", 8, 480)))
    await are_started(full, add_neighbour("python", Order("full", "large", 640, 220)))
    # The oldest of them runs longest, and so is sent a chunk that it has to acknowledge.
    preempted = send_all(full, "preempted", lambda way: way == "stall_plain")
    await are_started(full, preempted[0].order)
    preempted += send_all(full, "preempted", lambda way: way != "stall_plain")
    await are_started(full, *(cell.order for cell in preempted))
    full.hurry("large")
    full.gate.unlink()
    await full.reaches("preempted", "large", *(cell.order.name for cell in preempted))

    # An open pull may take one more request.
    add_neighbour("http", Order("full", "next", max_tokens=4))
    async with asyncio.timeout(PATIENCE):
        while len(await scene.stored("full")) < len(preempted) + 3:
            await asyncio.sleep(0.02)
    add_neighbour("plain", Order("full", "behind", max_tokens=4))
    crowd = [scene.send(ways[way], Order("full", f"{way}-{n}")) for way, count in CROWD.items() for n in range(count)]
    queued = await scene.queued("full", crowd)
    waiting = send_all(full, "queued")
    add_neighbour("http", Order("windowed", "beside", max_tokens=200, stream=True))
    decoding = send_all(windowed, "decoding")
    queued |= await scene.queued("full", waiting, known=queued)
    await windowed.reaches("decoding", "beside", *(cell.order.name for cell in decoding))

    await scene.leave([*preempted, *crowd, *waiting, *decoding], queued)
    full.hurry("old"), full.hurry("next"), windowed.hurry("beside")
    return {name: (wanted, await asyncio.wait_for(call, PATIENCE)) for name, (wanted, call) in neighbours.items()}


async def prefill_in_turn(scene, engine, cells):
    """An engine has one request at a time partway through its prompt."""
    ways = {}
    for cell in cells:
        if cell[0] not in ways or ways[cell[0]].act == "kill":
            ways[cell[0]] = await scene.way(cell[0])
        sent = send(scene, ways[cell[0]], engine.model, cell, prompt_tokens=1000, max_tokens=20)
        await engine.reaches("prefill", sent.order.name)
        await scene.leave([sent])


@pytest.fixture(scope="module")
def crowded(fleet):
    async def play():
        async with Scene(fleet) as scene:
            return scene.cells, await all_at_once(scene)

    return asyncio.run(play())


@pytest.fixture(scope="module")
def prefilling(fleet):
    async def play():
        cells = [cell for cell in GRID if cell[2] == "prefill"]
        async with Scene(fleet) as scene:
            lanes = zip(fleet.engines.values(), (WAYS[::2], WAYS[1::2]), strict=True)
            await asyncio.gather(*(prefill_in_turn(scene, e, [c for c in cells if c[0] in ways]) for e, ways in lanes))
            return scene.cells

    return asyncio.run(play())


def check(cell, state, bound):
    assert (cell.state_on_leaving, cell.last_state) == (state, state)
    assert 0 <= cell.stopped_at - cell.left_at <= bound
    assert cell.leaked_blocks == 0


@pytest.mark.parametrize("which", GRID, ids=name_of)
def test_the_work_stops_in_time_and_its_blocks_are_freed(request, which):
    way, _, state = which
    cells = request.getfixturevalue("prefilling") if state == "prefill" else request.getfixturevalue("crowded")[0]
    cell = cells[name_of(which)]
    # A killed HTTP client's kernel closes its connection.
    check(cell, state, 1 if way == "kill_http" else BOUNDS[cell.way.act])
    causes = {
        "timeout": ["timeout expired"],
        "freeze": ["did not respond", "--stall-timeout"],
        "stall": ["the connection closed" if way == "stall_http" else "--stall-timeout"],
    }
    if expected := causes.get(cell.way.act):
        assert any(cause in cell.heard for cause in expected), cell.heard


def test_a_long_backlog_of_dead_callers_leaves_the_queue_without_running(fleet, crowded):
    for way, count in CROWD.items():
        for number in range(count):
            check(crowded[0][f"{way}-{number}"], "queued", BOUNDS["kill"])
    assert not {name for name, cell in crowded[0].items() if cell.last_state == "queued"} & {
        *fleet.engines["full"].started()
    }


def test_live_neighbours_get_all_their_tokens(crowded):
    _, neighbours = crowded
    assert len(neighbours) == 5
    assert {name: got for name, (_, got) in neighbours.items()} == {name: n for name, (n, _) in neighbours.items()}


def orphans(fleet, model, kind):
    return fleet.metric("inferfleet_llm_orphans_total", model, kind=kind)


def test_the_metrics_show_it_and_return_to_zero(fleet, crowded, prefilling):
    assert fleet.metric("inferfleet_llm_preemptions_total", "full") > len(WAYS) * 2
    for model in fleet.engines:
        gauges = [f"inferfleet_llm_{name}" for name in ("requests_running", "requests_waiting", "kv_cache_use")]
        wait_until(lambda m=model, gauges=gauges: not fleet.depth(m) and not any(fleet.metric(g, m) for g in gauges))
        assert orphans(fleet, model, "caller_gone") > 0 and orphans(fleet, model, "detected") == 0


async def test_with_cancellation_broken_the_detector_aborts_the_orphans_and_spares_a_live_caller(fleet):
    """In one model KV use climbs, and in the windowed one it is flat."""
    async with Scene(fleet) as scene:
        scene.callback(fleet.breaker.unlink)
        # A cancel that is not heard, a death that is not noticed, and an ended request that is not aborted.
        ways = {name: await scene.way(name) for name in ("close_python", "kill_plain", "timeout_plain")}
        fleet.breaker.touch()
        cells, live = [], {}
        for model, route in zip(fleet.engines, ("python", "plain"), strict=True):
            live[model] = scene.call(scene.caller(route), Order(model, f"live-{model}", max_tokens=250))
            for name, way in ways.items():
                timeout = {"timeout": TIMEOUTS["prefill"]} if way.act == "timeout" else {}
                cells.append(scene.send(way, Order(model, f"{name}-{model}", max_tokens=1000, **timeout)))
        sent_at = time.time()
        for cell in cells:
            await fleet.engines[cell.order.model].reaches("decoding", cell.order.name)
        await scene.leave(cells)
        for cell in cells:
            assert cell.stopped_at >= sent_at + SETTLE_SECONDS and cell.leaked_blocks == 0
        for model, engine in fleet.engines.items():
            await asyncio.to_thread(wait_until, lambda model=model: orphans(fleet, model, "detected") == len(ways))
            assert engine.states == {f"live-{model}": "decoding"}
            engine.hurry(f"live-{model}")
        assert await asyncio.gather(*live.values()) == [250, 250]
    events = fleet.the_worker.events("aborted an orphaned generation that cancellation had missed")
    assert len(events) == len(cells) and len({event["reason"] for event in events}) == len(ways)
    orphaned = {one["model"]: one for one in await findings_of(fleet) if one["cause"] == "orphaned_generations"}
    assert all(f"detector aborted {len(ways)} generations" in orphaned[model]["evidence"] for model in fleet.engines)
