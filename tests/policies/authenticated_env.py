"""An environment that takes a credential, and includes a revoked one in its error message."""

from tests.support.faulty_env import FaultyEnv


class AuthenticatedEnv(FaultyEnv):
    """Raises PermissionError if `api_key` starts with `revoked`. `costs` is ignored."""

    def __init__(self, api_key, costs=None):
        if api_key.startswith("revoked"):
            raise PermissionError(f"{api_key} was refused")
        super().__init__()
