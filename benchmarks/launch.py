"""`python -m benchmarks.launch ARGS` is `celery ARGS`, under cProfile if BENCH_CPROFILE names a file stem."""

import importlib.metadata
import os


def hide_our_command():
    """`celery` imports every installed plug-in. A peer's users do not have ours, so a peer must not pay for it."""
    usual = importlib.metadata.entry_points

    def entry_points(**selection):
        found = usual(**selection)
        if selection.get("group") != "celery.commands":
            return found
        return importlib.metadata.EntryPoints(each for each in found if not each.value.startswith("celery_chains"))

    importlib.metadata.entry_points = entry_points


def profile(stem):
    """The main thread of this process and of each pool process, to a file each."""
    import atexit
    import cProfile

    from celery import signals

    profiler = cProfile.Profile()
    atexit.register(profiler.dump_stats, f"{stem}.prof")
    signals.worker_process_init.connect(lambda **_: (profiler.clear(), profiler.enable()), weak=False)
    signals.worker_process_shutdown.connect(lambda pid, **_: profiler.dump_stats(f"{stem}-pool{pid}.prof"), weak=False)
    profiler.enable()


if __name__ == "__main__":
    if os.environ.get("BENCH_PEER"):
        hide_our_command()
    if stem := os.environ.get("BENCH_CPROFILE"):
        profile(stem)

    from celery.__main__ import main

    main()
