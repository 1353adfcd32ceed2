"""The `sweep.*` keys, which control how a sweep's runs share the machines."""

from typing import Annotated

from pydantic import Field

from qfleet.core.settings import Count, Fraction, Number, PositiveCount, Settings

CpuCount = Annotated[Number, Field(ge=0.01)]


class SweepConfig(Settings):
    """The `sweep` section of a sweep file."""

    concurrent: PositiveCount | None = None
    """Maximum number of concurrent runs. Default: 4 on a cluster, else as many as fit the CPUs and memory."""
    retries: Count = 3
    """Maximum number of times that a failed run is retried from its checkpoint."""
    gpus: Fraction | None = None
    """Fraction of a GPU for each learner. Default: an even split of the GPUs where the command runs."""
    learner_cpus: CpuCount | None = None
    """CPUs that each learner requests on a cluster. Default: `learner.threads`, or 2."""
    actor_cpus: CpuCount | None = None
    """CPUs that each actor requests on a cluster. Default: one per subprocess environment, else 1."""
    learner_resource: str | None = None
    """Custom Ray resource that labels the nodes for learners and replay shards."""
    actor_resource: str | None = None
    """Custom Ray resource that labels the nodes for actors."""
    spread: bool = False
    """Place a run's learner, shards and first actor on different nodes, instead of as few as possible."""
