"""Custom environments with the sizes of `FaultyEnv`, and with each kind of `render` output."""

import time

import numpy as np

from tests.support.faulty_env import FaultyEnv

RED, BLUE = (255, 0, 0), (0, 0, 255)


class RandomRewardEnv(FaultyEnv):
    """The seed determines an episode's length and win flag. Each seed is appended to the file `seed_log`."""

    def __init__(self, seed_log=None, win_delay_s=0.0, **fault_args):
        super().__init__(**fault_args)
        self._seed_log, self._win_delay_s = seed_log, win_delay_s

    def reset(self, seed):
        self._length = 1 + seed % 9
        if self._seed_log:
            with open(self._seed_log, "a") as file:  # noqa: PTH123
                print(seed, file=file)
        time.sleep(self._win_delay_s * (self._length > 4))
        return super().reset(seed)

    def step(self, actions):
        step = super().step(actions)
        return type(step)(**vars(step) | {"won": self._length > 4})


class RenderingEnv(FaultyEnv):
    """Renders red until the final step, which is blue, in the format that `output` selects."""

    def __init__(self, output="bytes", render_mode=None, **fault_args):
        super().__init__(**fault_args)
        self._output, self._render_mode = output, render_mode

    def render(self):
        image = np.full((6, 8, 3), BLUE if self._step_count == self._length else RED, np.uint8)
        match self._output:
            case "bytes":
                return image if self._render_mode == "rgb_array" else None
            case "floats":
                return image / 255
            case "text":
                return f"\x1b[31mstep {self._step_count}\x1b[0m"
            case "prints":
                return print("step", self._step_count)
            case "raises":
                raise OSError("no display")
            case "numbers":
                return [1, 2, 3]
