"""Fingerprints of a run's custom code and simulator versions, which affect results but are not settings."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from qfleet.envs.registry import CUSTOM_FAMILIES
from qfleet.learner.config import BUILT_IN_COMPONENTS
from qfleet.results.loading.code_digests import hash_modules, hash_text
from qfleet.results.loading.run import QFLEET_PROGRAM, RunRecord, RunSettings

ENV_CODE = "env_code"
ABSENT = "absent"
"""The fingerprint of a module that the run's snapshot lacks: it was installed, or code.zip was deleted."""

_SIMULATOR_PACKAGES = {
    "smac": ("smac", "starcraft2"),
    "smacv2": ("smacv2", "starcraft2"),
    "grf": ("gfootball",),
    "smax": ("jaxmarl",),
}


@dataclass(frozen=True)
class Component:
    """An environment, a learner component or a simulator package, whose fingerprints are comparable."""

    key: str
    """Its name in labels and in `ignore_keys`."""
    source: str
    """The `env`, or the component's import path."""
    is_task: bool


@dataclass(frozen=True)
class Fingerprint:
    """A digest of a component's code, or the version of a package."""

    value: str
    module_digests: Mapping[str, str] | None = field(default=None, compare=False)
    """The digest of each module that the component depends on, or None for a package version."""


Fingerprints = dict[Component, Fingerprint]


def _get_import_paths(settings: RunSettings) -> dict[Component, str]:
    family, _, scenario = settings.env.partition("/")
    paths = {Component(ENV_CODE, settings.env, is_task=True): scenario} if family in CUSTOM_FAMILIES else {}
    for component_name in BUILT_IN_COMPONENTS:
        if isinstance(path := settings.values.get(f"learner.{component_name}"), str) and ":" in path:
            paths[Component(f"{component_name}_code", path, is_task=False)] = path
    return paths


def _get_versions(run: RunRecord, settings: RunSettings) -> Iterator[tuple[Component, Fingerprint]]:
    family, _, scenario = settings.env.partition("/")
    top_level_name = scenario.partition(":")[0].partition(".")[0]
    for package in (top_level_name,) if family in CUSTOM_FAMILIES else _SIMULATOR_PACKAGES.get(family, ()):
        if package in run.versions:
            yield Component(package, settings.env, is_task=True), Fingerprint(run.versions[package])


def _get_modules(import_paths: Iterable[str]) -> set[str]:
    return {path.partition(":")[0] for path in import_paths}


def compute_fingerprints(settings_by_run: Mapping[RunRecord, RunSettings]) -> dict[RunRecord, Fingerprints]:
    """Return each run's known fingerprints. A queued run and a sacred run have none."""
    paths = {
        run: _get_import_paths(settings)
        for run, settings in settings_by_run.items()
        if settings.program == QFLEET_PROGRAM
    }
    entry_modules = _get_modules(path for run_paths in paths.values() for path in run_paths.values())
    fingerprints = {run: dict(_get_versions(run, settings)) for run, settings in settings_by_run.items()}
    for run, run_paths in paths.items():
        for component, path in run_paths.items():
            if run.code is not None:
                digests = hash_modules(run.code, path, entry_modules)
                value = hash_text(repr(sorted(digests.items())))[:8] if digests else ABSENT
                fingerprints[run][component] = Fingerprint(value, digests)
    return fingerprints


def find_differing_modules(fingerprints: Iterable[Fingerprint]) -> list[str]:
    """Return the modules that differ among those of `fingerprints` that have a snapshot."""
    snapshots = [fingerprint.module_digests for fingerprint in fingerprints if fingerprint.module_digests]
    modules = {module for digests in snapshots for module in digests}
    return sorted(module for module in modules if len({digests.get(module) for digests in snapshots}) > 1)
