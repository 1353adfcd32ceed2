"""The fixture that runs a test against both kinds of StarCraft II fakes."""

from functools import partial

import pytest

from tests.envs.starcraft.fakes import install_fake_clients, install_fake_game_server


@pytest.fixture(params=[install_fake_clients, install_fake_game_server], ids=["fake_client", "real_client"])
def install_fakes(request, tmp_path):
    """Run a test with the fake clients and with the real ones, which checks that they behave alike."""
    return partial(request.param, tmp_path, win_step=6)
