"""The pytest side: the `bench` fixture, and the tables at the end of a run."""

import json
from pathlib import Path

import pytest

from . import allocator, machine, release, tables
from .arena import BFLOAT16_PEERS, PEERS, Arena, Entry, WorkerClock, installed
from .timing import take_turn
from .worker import call_in_new_process

RESULTS = pytest.StashKey[dict]()
RELEASE = pytest.StashKey[tuple]()
needs_proc = pytest.mark.skipif(
    not machine.PROCESS_STATUS.exists(), reason="memory is read from Linux's /proc"
)


def chosen_peers(config):
    option = config.option.peers
    names = list(PEERS) if option is None else [] if option == "none" else option.split(",")
    if unknown := set(names) - set(PEERS):
        raise pytest.UsageError(f"--peers takes {','.join(PEERS)} or none, not {sorted(unknown)}")
    return [name for name in names if installed(name)]


def pytest_configure(config):
    chosen_peers(config)
    try:
        if not config.option.system_allocator:
            allocator.preload_in_children()
        config.stash[RELEASE] = release.variables() if config.option.release else ()
    except (allocator.MissingAllocator, release.ReleaseError) as error:
        raise pytest.UsageError(str(error)) from None
    if config.option.release:
        call_in_new_process(release.check_imported, **dict(config.stash[RELEASE]))
    config.stash[RESULTS] = {
        "allocator": "tcmalloc" if allocator.is_preloaded() else "the system's allocator",
        "processor": machine.processor_name(),
        "cores": machine.core_count(),
        "quick": config.option.quick,
        "libraries": {name: "absent" for name in PEERS if not installed(name)},
        "races": [],
        "figures": [],
    }


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.benchmark(timer=WorkerClock.read))


class Rounds:
    """What a race needs of pytest-benchmark's fixture, on a machine that lacks that package."""

    def __init__(self):
        self.extra_info = {}

    def pedantic(self, one_round, rounds):
        for _ in range(rounds):
            one_round()


class Bench:
    """What a benchmark measures with, and where it files its results."""

    def __init__(self, request, arena, limits):
        self.arena = arena
        self.peers = chosen_peers(request.config)
        # Without bfloat16 instructions PyTorch's autocast is many times slower, and its LSTM fails.
        autocast_peers = BFLOAT16_PEERS if limits["bfloat16_flops"] else ()
        self.model_peers = ["torch", "compile", *autocast_peers]
        self.quick = request.config.option.quick
        self.release = request.config.stash[RELEASE]  # its environment variables, or ()
        self._request = request
        self._results = request.config.stash[RESULTS]

    def times(self, entries, pace):
        """Races `entries`, the first of which is ours, and returns their times by name."""
        has_fixture = self._request.config.pluginmanager.hasplugin("benchmark")
        benchmark = self._request.getfixturevalue("benchmark") if has_fixture else Rounds()
        times = self.arena.race(benchmark, entries, self._adjusted(pace))
        benchmark.extra_info.update(times)
        for library, _, variables in entries.values():
            ours = library.startswith(("hotgrad", "traced"))
            self._describe("hotgrad" if ours else library, variables)
        return times

    def own_times(self, library, cases, pace):
        """Our time on each of `cases`, which differ in size and so in their results."""
        rounds, *turn = self._adjusted(pace)
        worker = self.arena.worker(library)
        return [
            min(worker.call(take_turn, case, library, *turn) for _ in range(rounds))
            for case in cases
        ]

    def _adjusted(self, pace):
        return pace.quickened() if self.quick else pace

    def _describe(self, library, variables):
        name = " ".join([library, *map("=".join, variables)])
        if self.release and variables == self.release:
            name = f"the release ({release.COMMIT})"
        if name not in self._results["libraries"]:
            worker = self.arena.worker(library, variables)
            self._results["libraries"][name] = worker.call(machine.describe, library)

    def race(self, group, entries, pace):
        """Files a row that sets the first of `entries` beside the others and the release."""
        ours = next(iter(entries))
        library, case, variables = entries[ours]
        if self.release:
            entries = entries | {"release": Entry(library, case, variables + self.release)}
        times = self.times(entries, pace)
        self.row(group, case.name, times.pop(ours), times, case.flops, case.bytes_moved)

    def race_peers(self, group, case, peers, pace, ours="hotgrad"):
        """Files a row for `case` beside those of `peers` that are installed and chosen."""
        libraries = [ours, *(peer for peer in peers if peer in self.peers)]
        self.race(group, {library: Entry(library, case) for library in libraries}, pace)

    def row(self, group, case, ours, others, flops=0, bytes_moved=0):
        """Files our time beside the others'. The release and bfloat16 have ratios of their own."""
        peers = dict(others)
        released = peers.pop("release", None)
        bfloat16 = {name: peers.pop(name) for name in BFLOAT16_PEERS if name in peers}
        row = {"group": group, "case": case, "ours": ours, "peers": peers}
        row |= {"release": released, "bfloat16": bfloat16}
        self._results["races"].append(row | {"flops": flops, "bytes": bytes_moved})

    def figure(self, group, name, value, unit, at_most=None, at_least=None):
        """Files a measurement that is not a race, with the most or least that it should be."""
        figure = {"group": group, "name": name, "value": value, "unit": unit}
        self._results["figures"].append(figure | {"at_most": at_most, "at_least": at_least})


@pytest.fixture(scope="session")
def limits(pytestconfig):
    before = call_in_new_process(machine.measure_limits)
    yield before
    # A limit measured during a disturbance would flatter every share.
    after = before if pytestconfig.option.quick else call_in_new_process(machine.measure_limits)
    pytestconfig.stash[RESULTS]["limits"] = {key: max(before[key], after[key]) for key in before}


@pytest.fixture(scope="session")
def arena(limits):
    """Asks for `limits` so that no worker is alive while they are measured."""
    arena = Arena()
    yield arena
    arena.close()


@pytest.fixture
def bench(request, arena, limits):
    return Bench(request, arena, limits)


def pytest_terminal_summary(terminalreporter, config):
    results = config.stash[RESULTS]
    if "limits" not in results:
        return
    if config.option.results:
        path = Path(config.option.results)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(results, indent=1) + "\n")
    terminalreporter.section("benchmarks")
    terminalreporter.line(tables.render(results, every_row=config.option.verbose > 0))
