"""An environment with configurable fault injection."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from qfleet.core.specs import EnvSpec
from qfleet.envs.interface import Step

FAULTY_ENV = "python/tests.support.faulty_env:FaultyEnv"
FAULTY_EPISODE_REWARD = -1000.0
"""The reward of each step of an episode that will fail, so that counting such an episode is detectable."""


def _raise_error():
    raise RuntimeError("the simulator broke")


def _hang_forever():
    while True:
        ctypes.PyDLL(None).sleep(3600)  # Holds the GIL, so no Python signal handler can run.


def _flood_output_and_exit():
    for _ in range(2000):
        print("x" * 1000)
    print("final output line", file=sys.stderr)
    os._exit(7)


PROCESS_FAULTS = {
    "raise": _raise_error,
    "exit": lambda: sys.exit("no such scenario"),
    "segfault": lambda: ctypes.string_at(0),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "hang": _hang_forever,
    "flood_output": _flood_output_and_exit,
}
INVALID_STEP_FIELDS = {
    "shape": {"obs": np.zeros(3)},
    "ragged": {"obs": [[0.0], [0.0, 1.0]]},
    "nan": {"state": [0.0, np.nan]},
    "huge": {"reward": 1e60},
    "mask": {"available": [[1, 1, 1], [0, 0, 0]]},
}


class FaultyEnv:
    """Two agents get a reward of 1 for `length` steps, and win. The state is [seed % 1000, step count].

    `fault` is a key of PROCESS_FAULTS or INVALID_STEP_FIELDS. It is injected at `when` ("start", "reset", or
    "step" for the episode's final step), in episodes whose seed is a multiple of `every`. Each step takes
    `step_s`. With `leak_directory`, the constructor leaks an orphan process in a new session and a temporary
    directory, and records them in `leak_directory` for `read_leftover_resources`.
    """

    def __init__(
        self,
        fault=None,
        when="step",
        every=1,
        length=3,
        limit=10,
        step_s=0.0,
        obs_size=4,
        leak_directory=None,
    ):
        self.spec = EnvSpec(n_agents=2, n_actions=3, obs_size=obs_size, state_size=2, episode_limit=limit)
        self._fault, self._fault_phase, self._seed_divisor = fault, when, every
        self._length, self._step_s, self._leak_directory = length, step_s, leak_directory
        self._will_fail = fault is not None
        if leak_directory:
            self._leak_resources()
        self._inject_fault("start")

    def reset(self, seed):
        self._seed, self._step_count = seed, 0
        self._will_fail = self._fault is not None and seed % self._seed_divisor == 0
        return Step(**self._build_arrays(np.zeros(2)) | self._inject_fault("reset"))

    def step(self, actions):
        if self._step_s:
            time.sleep(self._step_s)
        self._step_count += 1
        is_final = self._step_count == self._length
        outcome = {
            "reward": FAULTY_EPISODE_REWARD if self._will_fail else 1.0,
            "terminated": is_final,
            "won": not self._will_fail,
        }
        return Step(
            **self._build_arrays(actions) | outcome | (self._inject_fault("step") if is_final else {})
        )

    def close(self):
        if self._leak_directory:
            Path(self._leak_directory, f"{os.getpid()}.closed").touch()

    def _build_arrays(self, actions):
        """Return the array fields of a `Step`. Each agent observes its previous action."""
        obs = np.empty((2, self.spec.obs_size), np.float32)
        obs.T[:] = actions
        state = [self._seed % 1000, self._step_count]
        return {"obs": obs, "state": state, "available": np.ones((2, 3), bool)}

    def _inject_fault(self, phase):
        """Trigger the fault if it is due in `phase`, and return the fields of `Step` to override."""
        if not self._will_fail or phase != self._fault_phase:
            return {}
        if self._fault in INVALID_STEP_FIELDS:
            return INVALID_STEP_FIELDS[self._fault]
        return PROCESS_FAULTS[self._fault]()

    def _leak_resources(self):
        source = (
            "import subprocess as s; "
            "print(s.Popen(['sleep', '600'], start_new_session=True, stdout=s.DEVNULL).pid)"
        )
        orphan_pid = int(subprocess.check_output([sys.executable, "-S", "-c", source]))
        directory = Path(tempfile.mkdtemp(prefix="sc-"))
        record_path = Path(self._leak_directory, f"{os.getpid()}.part")
        record_path.write_text(f"{os.getpid()}\n{os.getppid()}\n{orphan_pid}\n{directory.parent}")
        record_path.rename(record_path.with_suffix(".leaked"))


def read_leftover_resources(leak_directory):
    """Return the PIDs (worker, reaper, orphan) and the TMPDIR of each environment in `leak_directory`."""
    records = [path.read_text().split("\n") for path in Path(leak_directory).glob("*.leaked")]
    return [int(pid) for record in records for pid in record[:3]], [Path(record[3]) for record in records]
