"""Every command, start-up included, at its usual size and at ten times that: `python -m benchmarks.commands`."""

import argparse
import compileall
import os
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import click

import backstay
from backstay.cli import main as root_command
from benchmarks.command_project import Project, cpu_of_children
from benchmarks.command_scenes import SCENES, Scene
from benchmarks.harness import STORES, fresh_stores

_SCALES = (1, 10)


def _every_command(group: click.Group = root_command) -> list[str]:
    context, names = click.Context(group), []
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        inner = _every_command(command) if isinstance(command, click.Group) else [""]
        names += [f"{name} {rest}".strip() for rest in inner]
    return names


def _row(title: str, cells: list[str]) -> None:
    print(f"{title:<40}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def _cells(by_scale: dict[int, float]) -> list[str]:
    times = [f"{by_scale[scale] * 1000:,.0f}" if scale in by_scale else "" for scale in _SCALES]
    return [*times, f"{by_scale[10] / by_scale[1]:.1f}x" if len(by_scale) == 2 else ""]


def _play(scene: Scene, new_urls: dict, scales: list[int], options: argparse.Namespace) -> list[str]:
    """Prints the scene's rows, and returns their titles."""
    seconds: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    clock = cpu_of_children if options.cpu else time.perf_counter
    for store in list(new_urls)[: None if scene.uses_store else 1]:
        for scale in scales if scene.grows else [1]:
            for _ in range(options.rounds):
                with tempfile.TemporaryDirectory(prefix="backstay-bench-") as folder:
                    project = Project(Path(folder), new_urls[store], options.profile, clock)
                    scene.play(project, scale)
                for title, taken in project.seconds.items():
                    found = seconds[title][store]
                    found[scale] = min(taken, found.get(scale, taken))
    print(scene.title)
    for title, by_store in seconds.items():
        _row(f"  {title}", [cell for store in new_urls for cell in _cells(by_store[store])])
    return list(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", choices=STORES, action="append")
    parser.add_argument("--scene", choices=SCENES, action="extend", nargs="+")
    parser.add_argument("--scale", choices=_SCALES, type=int, action="append")
    parser.add_argument("--rounds", type=int, default=1, help="each figure is the least of this many")
    parser.add_argument("--cpu", action="store_true", help="report CPU time, which leaves out a probe's forked workers")
    parser.add_argument("--profile", metavar="DIR", type=Path, help="leave each command's cProfile data there")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("BACKSTAY_")]:
        del os.environ[name]
    # An installed wheel has its bytecode.
    compileall.compile_dir(Path(backstay.__file__).parent, quiet=1)

    with ExitStack() as stack:
        new_urls = {store: stack.enter_context(fresh_stores(store)) for store in options.store or STORES}
        _row("ms", [cell for store in new_urls for cell in (store, "10x", "ratio")])
        scenes = [SCENES[name] for name in options.scene or SCENES]
        timed = [title for scene in scenes for title in _play(scene, new_urls, options.scale or _SCALES, options)]
    if options.scene:
        return
    if untimed := [name for name in _every_command() if not any(f"{row} ".startswith(f"{name} ") for row in timed)]:
        raise SystemExit(f"No scene times these: {', '.join(untimed)}")


if __name__ == "__main__":
    main()
