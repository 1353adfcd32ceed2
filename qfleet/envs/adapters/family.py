"""The three families of custom environments. User code is imported only by `make_env`, in a worker."""

from typing import Any, ClassVar

from qfleet.core.errors import ConfigError
from qfleet.envs.adapters.loading import call_factory, get_parameters
from qfleet.envs.adapters.options import AdapterOptions, DictEnvOptions, RllibOptions
from qfleet.envs.adapters.seeding import make_seeded_env
from qfleet.envs.family import EnvArgs, SubprocessFamily
from qfleet.envs.interface import Environment
from qfleet.system.dependencies import CheckResult, check_package, get_package_versions
from qfleet.system.imports import import_callable, is_import_path


class _CustomEnvFamily(SubprocessFamily):
    """A family whose scenario is the import path of a user's factory: `MODULE:FACTORY`."""

    default_factory: ClassVar[str] = ""
    """The factory's name if the scenario names only a module."""
    example: ClassVar[str]
    """A valid `env` for error messages."""
    options_type: ClassVar[type[AdapterOptions]] = AdapterOptions

    def resolve_scenario(self, scenario: str) -> str:
        """Check the syntax of the import path `scenario`, without importing it."""
        if not is_import_path(*self._split_import_path(scenario)):
            raise ConfigError(
                f"Expected {self.pattern} after the slash, as in '{self.example}', but found '{scenario}'. "
                "MODULE is a dotted module name, without '.py'."
            )
        return scenario

    def resolve_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Validate the adapter's options in `args`. The other keys pass through unchanged."""
        return self.options_type.resolve_args(args)

    def upgrade_args(self, scenario: str, args: EnvArgs) -> dict[str, Any]:
        """Add the adapter options that select the behavior of format 1."""
        return self.options_type.upgrade_args(args)

    def get_user_modules(self, scenario: str) -> list[str]:
        """Return the factory's module."""
        return [self._split_import_path(scenario)[0]]

    def _split_import_path(self, scenario: str) -> tuple[str, str]:
        module_name, separator, factory_name = scenario.partition(":")
        return module_name, factory_name if separator else self.default_factory


class PettingZooFamily(_CustomEnvFamily):
    """Environments that implement PettingZoo's parallel API."""

    summary = "A custom PettingZoo environment (parallel API)"
    pattern = "MODULE[:FACTORY]"
    example = "pettingzoo/mpe2.simple_spread_v4"
    default_factory = "parallel_env"
    options_type = DictEnvOptions

    def check_installation(self, scenario: str | None) -> list[CheckResult]:
        """Check that PettingZoo is installed."""
        return [check_package("pettingzoo", "make pettingzoo")]

    def get_versions(self) -> dict[str, str]:
        """Return the versions of PettingZoo, Gymnasium and MPE2."""
        return get_package_versions("pettingzoo", "gymnasium", "mpe2")

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Call the factory with `args` as keyword arguments, and adapt the result."""
        from qfleet.envs.adapters.pettingzoo import PettingZooAdapter

        factory, options = import_callable(*self._split_import_path(scenario)), DictEnvOptions.from_args(args)
        return make_seeded_env(
            lambda arguments: PettingZooAdapter(call_factory(factory, arguments), arguments, options),
            options.get_constructor_args(args),
            get_parameters(factory),
            options,
        )


class RllibFamily(_CustomEnvFamily):
    """Environments that implement RLlib's `MultiAgentEnv`."""

    summary = "A custom RLlib MultiAgentEnv"
    pattern = "MODULE:CLASS"
    example = "rllib/my_env:MyEnv"
    options_type = RllibOptions

    def get_versions(self) -> dict[str, str]:
        """Return the versions of Ray and Gymnasium."""
        return get_package_versions("ray", "gymnasium")

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Call the class with `args` as its config dict, and adapt the result."""
        from qfleet.envs.adapters.rllib import RllibAdapter, call_rllib_factory

        factory, options = import_callable(*self._split_import_path(scenario)), RllibOptions.from_args(args)
        return make_seeded_env(
            lambda arguments: RllibAdapter(call_rllib_factory(factory, arguments), arguments, options),
            options.get_constructor_args(args),
            None if get_parameters(factory) else {},
            options,
        )


class PythonFamily(_CustomEnvFamily):
    """Environments that implement qfleet's interface, PyMARL's or EPyMARL's."""

    summary = "A custom environment with qfleet's or PyMARL's interface"
    pattern = "MODULE:FACTORY"
    example = "python/my_env:MyEnv"

    def make_env(self, scenario: str, args: EnvArgs) -> Environment:
        """Call the factory with `args` as keyword arguments, and adapt the result."""
        from qfleet.envs.adapters.python import adapt_env

        factory, options = import_callable(*self._split_import_path(scenario)), AdapterOptions.from_args(args)
        return make_seeded_env(
            lambda arguments: adapt_env(call_factory(factory, arguments), options),
            options.get_constructor_args(args),
            get_parameters(factory),
            options,
        )
