"""The `learner.*` keys."""

from typing import Annotated, Literal, get_args

from pydantic import Field, ValidationInfo, field_validator

from qfleet.core.arguments import Arguments
from qfleet.core.settings import Count, Fraction, Number, PositiveCount, PositiveNumber, Settings
from qfleet.learner.registry import AlgorithmSpec, MixerName
from qfleet.system.imports import is_import_path

LayerWidth = Annotated[PositiveCount, Field(le=4096)]
EnsembleSize = Annotated[PositiveCount, Field(le=256)]
EpisodeCount = Annotated[PositiveCount, Field(le=4096)]
LossWeight = Annotated[Number, Field(ge=0)]

GPU_HIDDEN_SIZE = 64
"""The `learner.hidden` at which the GPU kernels keep the recurrent weights in on-chip memory."""
BUILT_IN_COMPONENTS = {
    "agent": ("gru", "entity"),
    "mixer": get_args(MixerName),
    "target": ("q_lambda",),
    "loss": (),
}
"""The keys that accept the import path of a custom component, each with its built-in values."""


class QplexConfig(Settings):
    """The `learner.qplex.*` keys."""

    heads: EnsembleSize = 4
    """Number of attention heads that compute QPLEX's advantage weights."""
    layers: Annotated[PositiveCount, Field(le=3)] = 1
    """Number of hidden layers in each of QPLEX's attention heads."""


class WeightedConfig(Settings):
    """The `learner.weighted.*` keys."""

    weight: Fraction = 0.1
    """Loss weight α of the transitions that Weighted QMIX down-weights. The others have weight 1."""
    width: LayerWidth = 256
    """Hidden layer width of Weighted QMIX's unrestricted mixer."""


class QtranConfig(Settings):
    """The `learner.qtran.*` keys."""

    greedy_weight: LossWeight = 1.0
    """Loss weight of QTRAN's constraint at the greedy joint action."""
    taken_weight: LossWeight = 0.1
    """Loss weight of QTRAN's constraint at the joint action taken."""


class GvrConfig(Settings):
    """The `learner.gvr.*` keys."""

    shaping: bool = True
    """Whether GVR uses inferior target shaping."""
    replay: bool = True
    """Whether GVR uses superior experience replay."""
    adaptive: bool = True
    """Whether GVR's superiority threshold is at least three standard deviations of the critics' values."""
    alpha: Annotated[Fraction, Field(gt=0, lt=1)] = 0.2
    """Distance of an inferior action's target below the greedy value, as a fraction of that value."""
    margin: PositiveNumber = 0.1
    """Minimum relative gain over the critics' value that makes an action superior."""
    replay_weight: LossWeight = 0.1
    """Loss weight ρ of the batch of superior episodes. Use 1 in a deterministic environment."""
    replay_capacity: EpisodeCount = 32
    """Maximum number of superior episodes that GVR stores."""
    replay_batch: EpisodeCount = 8
    """Number of superior episodes replayed in each update."""
    critics: EnsembleSize = 5
    """Number of critics that estimate the state value of the greedy policy."""
    critic_lr: PositiveNumber = 1e-3
    """Learning rate of GVR's critics."""
    greedy_capacity: EpisodeCount = 64
    """Maximum number of greedy episodes that GVR stores to train its critics."""
    greedy_batch: EpisodeCount = 16
    """Number of greedy episodes sampled for each update of GVR's critics."""


class DiagnosticsConfig(Settings):
    """The `learner.diagnostics.*` keys."""

    target_error: bool = False
    """Whether to log the difference between the TD targets and the returns of greedy episodes."""
    variance: bool = False
    """Whether to log the variance of the bootstrap values across the ensemble."""
    unseen: bool = False
    """Whether to log the fraction of bootstraps at state-action pairs that are in no training episode."""
    unseen_bin: PositiveNumber = 1.0
    """Bin width of the `unseen` diagnostic: state features are divided by it and truncated."""
    central_q: bool = False
    """Whether to train a centralized Q network beside the algorithm, for comparison."""
    qplex_weights: bool = False
    """Whether to log statistics of QPLEX's advantage weights."""


class LearnerConfig(Settings):
    """The `learner.*` keys."""

    agent: str = "gru"
    """Agent network: `gru`, `entity` or a custom `MODULE:CLASS`."""
    agent_args: Arguments = Field(default_factory=dict)
    """Keyword arguments of a custom agent network."""
    mixer: str | None = None
    """Mixer that replaces the algorithm's: `qmix`, `vdn`, `qplex`, `qplex_star` or a custom `MODULE:NAME`.

    GVR, Weighted QMIX and FACMAC accept neither `qplex` nor `qplex_star`.
    """
    mixer_args: Arguments = Field(default_factory=dict)
    """Keyword arguments of a custom mixer."""
    target: str = "q_lambda"
    """Function from bootstrap values to TD targets: `q_lambda` or a custom `MODULE:NAME`.

    It must have no trainable parameters.
    """
    target_args: Arguments = Field(default_factory=dict)
    """Keyword arguments of a custom target function."""
    loss: str | None = None
    """`MODULE:NAME` of a custom term that is added to the loss."""
    loss_args: Arguments = Field(default_factory=dict)
    """Keyword arguments of a custom loss term."""
    ensemble: EnsembleSize = 8
    """Number of agent networks, which share the mixer. For FACMAC and MADDPG, the number of critics."""
    hidden: LayerWidth = 64
    """Hidden size of the agent network. The CPU kernels need a multiple of 16, and the GPU kernels 64."""
    mixing_width: LayerWidth = 32
    """Width of QMIX's mixing layer."""
    hypernet_width: LayerWidth = 64
    """Hidden layer width of the mixer's hypernetworks."""
    critic_width: LayerWidth = 64
    """Hidden layer width of the critics of FACMAC, MADDPG, QTRAN and GVR."""
    start_action: Count | None = None
    """Index of an action whose initial output bias is raised by 1, so that it starts as the greedy action."""
    gamma: Fraction = 0.99
    """Discount factor γ."""
    td_lambda: Fraction = 0.4
    """λ of the λ-return. For an annealed algorithm, the value λ* toward which λ decays."""
    batch_size: PositiveCount = 128
    """Number of episodes in a batch."""
    episodes_per_update: PositiveCount = 8
    """Number of new training episodes between updates, for any number of actors."""
    sync_episodes: PositiveCount = 200
    """Number of training episodes between syncs of the target networks."""
    sync_updates: PositiveCount | None = None
    """Number of updates between syncs of the target networks. If set, it replaces `sync_episodes`."""
    greedy_every: PositiveCount = 5
    """Number of training episodes per greedy episode, if GVR or a diagnostic needs greedy episodes."""
    optimiser: Literal["adam", "rmsprop"] = "adam"
    """Optimizer of the networks. RMSprop's smoothing constant is 0.99."""
    optimiser_eps: PositiveNumber = 1e-8
    """The ε in the optimizer's denominator."""
    lr: PositiveNumber = 1e-3
    """Learning rate of the value networks."""
    actor_lr: PositiveNumber = 2.5e-3
    """Learning rate of the policy network of FACMAC and MADDPG."""
    loss_scale: PositiveNumber = 0.5
    """Factor by which the squared TD errors are multiplied in the loss."""
    grad_clip: PositiveNumber = 10.0
    """Maximum gradient norm, over all parameters of each optimizer."""
    mixers: EnsembleSize = 1
    """Number of mixers that are applied to the same utilities."""
    bootstrap: Literal["double", "mean", "min", "max", "average_first"] = "double"
    """How the target values of the ensemble's members are reduced to one bootstrap value."""
    subset: EnsembleSize = 2
    """Number of members, sampled for each update, over which `bootstrap=min` or `max` reduces."""
    mixer_dropout: Annotated[Fraction, Field(lt=1)] = 0.0
    """Dropout probability of QMIX's mixing layer."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Device of the learner. `auto` selects a GPU if the host has one. An unusable GPU is an error."""
    threads: Annotated[PositiveCount, Field(le=1024)] | None = None
    """Number of CPU threads of the learner. Default: one per core, or the run's allocation in a sweep."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Precision of the networks' matrix multiplications. Weights, targets and losses are always float32."""
    cache_bytes: Count | None = None
    """Maximum size of the episode cache on the learner's device. Default: the whole buffer, if it fits."""
    qplex: QplexConfig = Field(default_factory=QplexConfig)
    weighted: WeightedConfig = Field(default_factory=WeightedConfig)
    qtran: QtranConfig = Field(default_factory=QtranConfig)
    gvr: GvrConfig = Field(default_factory=GvrConfig)
    diagnostics: DiagnosticsConfig = Field(default_factory=DiagnosticsConfig)

    @field_validator(*BUILT_IN_COMPONENTS)
    @classmethod
    def _validate_component_name(cls, name: str | None, info: ValidationInfo) -> str | None:
        module, _, attribute = (name or "").partition(":")
        if name is None or is_import_path(module, attribute):
            return name
        built_in_names = BUILT_IN_COMPONENTS[str(info.field_name)]
        if name.lower() not in built_in_names:
            choices = [*built_in_names, "an import path such as my_file:MyClass"]
            raise ValueError(f"should be {' or '.join(choices)}")
        return name.lower()

    @property
    def custom_components(self) -> dict[str, str]:
        """The import path of each custom component, by its key."""
        return {key: path for key in BUILT_IN_COMPONENTS if ":" in (path := getattr(self, key) or "")}

    def needs_greedy_episodes(self, algorithm: AlgorithmSpec) -> bool:
        """Return whether `algorithm` or a diagnostic reads episodes that were run without exploration."""
        return algorithm.trains_on_greedy_episodes(self) or self.diagnostics.target_error

    def validate_for_algorithm(self, algo: str, algorithm: AlgorithmSpec) -> None:
        """Raise ValueError for a setting that would have no effect under `algorithm`, named `algo`."""
        for key in BUILT_IN_COMPONENTS:
            if key not in self.custom_components and (arguments := getattr(self, f"{key}_args")):
                raise ValueError(
                    f"learner.{key}_args.{min(arguments)} is set, "
                    f"but learner.{key} is not a custom component."
                )
        if self.start_action is not None and self.agent != "gru":
            raise ValueError(f"learner.start_action needs learner.agent=gru, not {self.agent}.")
        algorithm.validate_config(algo, self)
        mixer = self.mixer or algorithm.mixer
        if self.mixers > 1 and mixer == "vdn":
            raise ValueError(
                f"VDN's mixer has no weights, so learner.mixers={self.mixers} would only scale the loss."
            )
        if self.mixer_dropout and mixer != "qmix":
            raise ValueError(f"learner.mixer_dropout needs QMIX's mixer, not {mixer}.")
        if self.bootstrap in ("min", "max") and self.subset > self.ensemble * self.mixers:
            raise ValueError(
                f"learner.subset ({self.subset}) is larger than the ensemble "
                f"({self.ensemble * self.mixers}). Lower it, or raise learner.ensemble."
            )
