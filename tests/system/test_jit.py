"""Tests of the invalidation of the JIT cache."""

import subprocess
import sys

KERNEL_SOURCE = """
from qfleet.system.jit import jit_compile
from simulator.engine.units import DAMAGE

@jit_compile
def get_damage():
    return DAMAGE
"""


def test_edit_of_constant_in_another_directory_invalidates_the_cache(tmp_path):
    (engine_directory := tmp_path / "simulator/engine").mkdir(parents=True)
    (engine_directory / "kernel.py").write_text(KERNEL_SOURCE)
    (engine_directory / "units.py").write_text("from ..constants import DAMAGE")
    script = f"import sys; sys.path.append({str(tmp_path)!r}); from simulator.engine.kernel import get_damage"
    for damage in (1, 20):
        (tmp_path / "simulator/constants.py").write_text(f"DAMAGE = {damage}")
        assert (
            int(subprocess.check_output([sys.executable, "-c", f"{script}; print(get_damage())"])) == damage
        )
