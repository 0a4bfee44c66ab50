"""Run commands at once on one GPU, and suspend all the others while any of them is timing.

Most of a notebook's time goes on compiling, which needs only the CPU, so several can be
recorded in less time than one after another. Each takes longer, and build times include the pauses.

    python scripts/side_by_side.py LOGS "nbhelpers record notebooks/01*" "nbhelpers record ..."
"""

import argparse
import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil


def other_jobs(jobs: list[int], timer: int) -> list[psutil.Process]:
    """Return every process of the jobs that `timer` is no part of."""
    processes = {process.pid: process for process in psutil.process_iter(["ppid"])}

    def job_of(pid: int) -> int | None:
        while pid in processes and pid not in jobs:
            pid = processes[pid].info["ppid"] or -1
        return pid if pid in jobs else None

    spared = (None, job_of(timer))
    return [process for pid, process in processes.items() if job_of(pid) not in spared]


def signal_all(processes: list[psutil.Process], action: str) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            getattr(process, action)()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="folder for each command's output")
    parser.add_argument("commands", nargs="+", help="shell commands")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)
    turn = args.logs.resolve() / "turn"
    turn.write_text("")
    hook = [str(Path(__file__).resolve().with_name("turns")), os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "NBHELPERS_TURN_FILE": str(turn),
        "PYTHONPATH": os.pathsep.join(filter(None, hook)),
    }

    running = {}
    for number, command in enumerate(args.commands):
        with (args.logs / f"{number}.log").open("w") as log:
            running[number] = psutil.Popen(
                command, shell=True, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
    started, failed = time.monotonic(), False
    suspended: list[psutil.Process] = []
    try:
        while running:
            time.sleep(0.005)
            timer, _, answered = turn.read_text().partition(" ")
            timing = bool(timer) and psutil.pid_exists(int(timer))
            if not (timing and answered):
                signal_all(suspended, "resume")
                suspended = []
            if timing and not answered:
                suspended = other_jobs([job.pid for job in running.values()], int(timer))
                signal_all(suspended, "suspend")
                turn.write_text(f"{timer} go")
            for number, job in list(running.items()):
                if (status := job.poll()) is not None:
                    failed |= status != 0
                    seconds = time.monotonic() - started
                    print(f"{number}: exit {status} after {seconds:.0f} s", flush=True)
                    del running[number]
    finally:
        signal_all(suspended, "resume")
    return int(failed)


if __name__ == "__main__":
    raise SystemExit(main())
