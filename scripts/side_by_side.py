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

POLL_SECONDS = 0.005


class Turns:
    """Answers the requests that turns/sitecustomize.py writes to a file.

    The file is empty while nothing is timing. A process writes "PID" to ask, waits until that has
    become "PID go", and empties the file when it has finished.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._suspended: list[psutil.Process] = []
        path.write_text("")

    def update(self, jobs: list[int]) -> None:
        """Suspend the other jobs if a process has asked, or resume them if it has finished."""
        timer, _, answer = self.path.read_text().partition(" ")
        is_timing = bool(timer) and psutil.pid_exists(int(timer))
        if is_timing and answer:
            return
        self.resume_all()
        if not is_timing:
            return
        self._suspended = other_jobs(jobs, int(timer))
        for process in self._suspended:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        self.path.write_text(f"{timer} go")

    def resume_all(self) -> None:
        """Let every suspended process go on."""
        for process in self._suspended:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._suspended = []


def other_jobs(jobs: list[int], timer: int) -> list[psutil.Process]:
    """Find the processes to suspend.

    Args:
        jobs: The id of each job's first process.
        timer: The id of the process that wants to time something.

    Returns:
        Every process of the jobs that `timer` is no part of.
    """
    processes = {process.pid: process for process in psutil.process_iter(["ppid"])}

    def job_of(pid: int) -> int | None:
        while pid in processes and pid not in jobs:
            pid = processes[pid].info["ppid"] or -1
        return pid if pid in jobs else None

    spared = (None, job_of(timer))
    return [process for pid, process in processes.items() if job_of(pid) not in spared]


def start_jobs(commands: list[str], logs: Path, turn_file: Path) -> dict[int, psutil.Popen]:
    """Start each command with the hook that makes it ask for turns. Return them by number."""
    python_path = str(Path(__file__).resolve().with_name("turns"))
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    environment = os.environ | {"NBHELPERS_TURN_FILE": str(turn_file), "PYTHONPATH": python_path}
    jobs = {}
    for number, command in enumerate(commands):
        with (logs / f"{number}.log").open("w") as log:
            jobs[number] = psutil.Popen(
                command, shell=True, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
    return jobs


def main() -> int:
    """Return 1 if any command failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, help="folder for each command's output")
    parser.add_argument("commands", nargs="+", help="shell commands")
    args = parser.parse_args()
    args.logs.mkdir(parents=True, exist_ok=True)

    turns = Turns(args.logs.resolve() / "turn")
    running = start_jobs(args.commands, args.logs, turns.path)
    started = time.monotonic()
    statuses = []
    try:
        while running:
            time.sleep(POLL_SECONDS)
            turns.update([job.pid for job in running.values()])
            for number, job in list(running.items()):
                status = job.poll()
                if status is None:
                    continue
                seconds = time.monotonic() - started
                print(f"{number}: exit {status} after {seconds:.0f} s", flush=True)
                statuses.append(status)
                del running[number]
    finally:
        turns.resume_all()
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    raise SystemExit(main())
