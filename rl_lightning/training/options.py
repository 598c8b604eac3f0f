"""The options that all algorithms share, and how options are checked."""

import contextlib
import os
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainValidator,
    PositiveFloat,
)

from rl_lightning import user_code
from rl_lightning.envs import atari
from rl_lightning.envs.info import InfoKeys
from rl_lightning.envs.source import EnvSource
from rl_lightning.errors import OptionError, did_you_mean
from rl_lightning.policies.networks import Activation
from rl_lightning.policies.policy import NETWORK_OPTIONS
from rl_lightning.redaction import without_secrets
from rl_lightning.updates.schedules import Schedule, Scheduled

MAX_ENVS = 65_536
_GATHERINGS = ("last", "sum", "mean", "max")
_SHARED_CURVES = ("episode_return", "episode_length", "episodes", "loss", "learning_rate")
_MOST_PROBLEMS = 10
_NUMBER = pydantic.TypeAdapter(NonNegativeFloat, config={"allow_inf_nan": False})


def _as_number(value: Any) -> Any:
    """Reads `1e6` as a number even where YAML did not, and refuses `true`, which Python calls 1."""
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    is_numeral = isinstance(value, str) and value[:1].isdigit() and "," not in value
    return float(value) if is_numeral else value


def or_auto(kind: Any) -> PlainValidator:
    """For an option that is a number of this kind, or the word auto."""
    number = pydantic.TypeAdapter(kind, config={"allow_inf_nan": False})

    def read(value: Any) -> Any:
        with contextlib.suppress(ValueError):
            return value if value == "auto" else number.validate_python(_as_number(value))
        raise ValueError(f"it must be auto, or a number{'' if kind is float else ' from 0 up'}")

    return PlainValidator(read)


def _as_scheduled(value: Any) -> Scheduled:
    if isinstance(value, Mapping) and "class_path" not in value:
        return Schedule(**value)
    if isinstance(value, str) and value.startswith("lin_"):  # As RL Zoo writes it.
        return Schedule(_NUMBER.validate_python(value.removeprefix("lin_")))
    if isinstance(value, Schedule):
        return value
    if callable(value) or isinstance(value, Mapping) or (isinstance(value, str) and ":" in value):
        return _as_part(value)
    return _NUMBER.validate_python(_as_number(value))


def _as_part(value: Any) -> user_code.Part:
    if isinstance(value, Mapping):
        is_valid = isinstance(value.get("class_path"), str)
        is_valid &= isinstance(value.get("init_args", {}), dict)
        if is_valid and value.keys() <= {"class_path", "init_args"}:
            return dict(value)
    elif isinstance(value, str) or (callable(value) and not hasattr(value, "_modules")):
        return value
    raise ValueError(
        "it must be a class or function (not an instance), its name as module:name, or "
        "{class_path: module:name, init_args: {...}}"
    )


def _as_demonstrations(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and "class_path" in value:
        return _as_part(value)
    is_object = hasattr(value, "iterate_episodes") or hasattr(value, "act")
    if value is None or isinstance(value, str) or is_object or callable(value):
        return value
    raise ValueError("it must be a Minari dataset, or a function from an observation to an action")


def _as_optimizer(value: Any) -> Any:
    return f"torch.optim.{value}" if isinstance(value, str) and value.isidentifier() else value


def _as_info_keys(value: Any) -> list[str] | dict[str, str]:
    keys = dict(value) if isinstance(value, Mapping) else list(_as_list(value))
    for key in keys:
        if not isinstance(key, str) or (isinstance(keys, dict) and keys[key] not in _GATHERINGS):
            raise ValueError(f"it must list keys, or map each to one of {', '.join(_GATHERINGS)}")
        if key in _SHARED_CURVES:
            raise ValueError(f"'{key}' is the name of one of our curves. Rename it in info")
    return keys


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, BeforeValidator(_as_number)]
Count = Annotated[Whole, Field(ge=1)]
Steps = Annotated[Whole, Field(ge=0)]
Share = Annotated[float, BeforeValidator(_as_number), Field(ge=0, le=1)]
Rate = Annotated[Scheduled, PlainValidator(_as_scheduled)]
Part = Annotated[user_code.Part, PlainValidator(_as_part)]
ActivationName = Annotated[Activation, BeforeValidator(lambda name: str(name).lower())]
Sizes = Annotated[list[Count], BeforeValidator(_as_list), Field(max_length=1000)]
Convolution = Annotated[list[Count], Field(min_length=3, max_length=3)]
LogStd = Annotated[float, Field(ge=-20, le=20)]
Arguments = Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})]
EnvCount = Annotated[Count, Field(le=MAX_ENVS)]


class Options(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        validate_default=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )
    fixed_on_resume: ClassVar[tuple[str, ...]] = (
        "env", "env_kwargs", "wrappers", "n_envs", *NETWORK_OPTIONS, "normalize_rewards",
        "optimizer", "clip_rewards", "terminal_on_life_loss", "demonstrations",
    )  # fmt: skip
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate.start": {"low": 1e-4, "high": 5e-3, "log": True},
        "gamma": [0.95, 0.98, 0.99, 0.995],
    }
    """What `tune` searches by default. Each choice of a size needs a build, so sizes have few."""

    env: Any = "CartPole-v1"
    """A Gymnasium id, `module:Id` or `module:function`. In Python, also a function, an environment
    or a vector environment."""
    env_kwargs: Arguments = {}
    """Arguments for the environment."""
    wrappers: Annotated[list[Part], BeforeValidator(_as_list)] = []
    """Gymnasium wrappers, innermost first."""
    info_keys: Annotated[list[str] | dict[str, str], PlainValidator(_as_info_keys)] = []
    """Keys of `info` that become curves: a list, for their values at each episode's end, or a
    mapping from each to last, sum, mean or max over the episode."""
    n_envs: EnvCount = 1
    """Environments on each rank."""
    n_workers: Annotated[Steps, Field(le=1024)] = 0
    """Processes that share the environments between them. With 0, they step in this one."""
    frame_stack: Annotated[Count, Field(le=1024)] = 1
    """How many of the latest observations the policy sees. 4 on Atari."""
    clip_rewards: bool = False
    """Learn from rewards clipped to -1 to 1. True on Atari."""
    terminal_on_life_loss: bool = False
    """Learn as if an episode ended whenever `info["lives"]` falls. True on Atari."""

    total_timesteps: Count = 100_000
    """The budget, in steps of all environments on all ranks."""
    total_episodes: Count | None = None
    """A second limit, in training episodes."""
    reward_threshold: float | None = None
    """Stop once the mean return of an evaluation reaches this."""

    learning_rate: Rate = Schedule(1.5e-3, 0.0)
    """A number or a schedule."""
    gamma: Share = 0.99
    """The discount."""
    max_grad_norm: PositiveFloat | None = 0.5
    """Gradients are scaled down to this norm. `null` turns that off."""
    optimizer: Annotated[Part | None, BeforeValidator(_as_optimizer)] = None
    """An optimiser class in place of Adam."""
    init_from: Annotated[str | None, BeforeValidator(user_code.describe)] = None
    """A checkpoint whose policy a new run starts from."""
    demonstrations: Annotated[Any, PlainValidator(_as_demonstrations)] = None
    """What a new run first learns to imitate: a Minari dataset (its id, its folder or itself), or
    a controller (a function from an observation to an action, or its `module:name`)."""
    demonstration_episodes: Annotated[Count, Field(le=1_000_000)] = 20
    """How many episodes a controller plays."""
    cloning_steps: Steps = 2_000
    """Gradient steps of imitation before the run begins. 0 with `init_from`."""

    encoder: Part | None = None
    """A network class in place of the encoder that the observation space suggests."""
    conv_arch: Annotated[list[Convolution], Field(min_length=1, max_length=1000)] | None = None
    """For images, [filters, kernel, stride] of each convolution, in place of the usual CNN.
    `net_arch` follows straight on."""
    net_arch: Sizes | None = None
    """Hidden sizes. `null` means [64, 64], or none after the Nature CNN."""
    activation: ActivationName = "relu"
    """relu, tanh, elu, gelu, silu or leaky_relu."""
    layer_norm: bool = True
    """LayerNorm before each hidden activation."""
    normalize_observations: bool = True
    """Standardise observations by their running mean and deviation."""
    normalize_pixels: bool = False
    """Standardise each pixel of a uint8 image too, so that what moves stands out."""
    normalize_rewards: bool = True
    """Learn from rewards divided by the running size of the returns."""

    eval_freq: Steps | None = None
    """Steps between evaluations. 0 turns them off; `null` is a twentieth of the run, or up to a
    fifth where episodes can be long, and at least 5,000."""
    n_eval_episodes: Annotated[Count, Field(le=1_000_000)] = 10
    """Episodes in each evaluation, and in a test."""
    n_eval_envs: EnvCount = 20
    """At most this many environments play those episodes side by side."""
    eval_env: Any = None
    """An environment to evaluate on, in place of `env`. It gets the same wrappers, and those of
    `env_kwargs` that it takes."""
    eval_env_kwargs: Arguments = {}
    """Arguments that are laid over `env_kwargs` for evaluation, as for a held-out split."""
    eval_deterministic: bool = True
    """Evaluate the greedy policy, instead of sampling from it."""
    max_eval_episode_steps: Count | None = None
    """Where evaluation cuts an episode. `null` means the environment's time limit, or 10,000."""
    log_freq: Count | None = None
    """Steps between points on the curves. `null` is a hundredth of the run, from 100 to 5,000."""
    video_freq: Steps = 0
    """Steps between clips of the policy in TensorBoard. 0 turns them off."""
    compile: Literal["auto"] | bool = "auto"
    """Compile acting and updating: true, false, or auto (where the planned work repays it)."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _atari_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_atari = atari.find_spec(values.get("env")) is not None
        return atari.LEARNING_DEFAULTS | values if is_atari else values

    @pydantic.model_validator(mode="after")
    def _check_threshold(self) -> Self:
        if self.reward_threshold is not None and self.eval_freq == 0:
            raise ValueError(
                "reward_threshold needs evaluation, which eval_freq=0 turns off. Set the threshold "
                "to null, or eval_freq above 0"
            )
        return self

    def suited_defaults(self, task: EnvSource) -> dict[str, Any]:
        """Defaults that suit this run better. The Nature CNN has no LayerNorm to steady it."""
        return {}

    def defaults_for_a_clone(self, task: EnvSource) -> dict[str, Any]:
        """For a run that starts from demonstrations, and so has something to lose."""
        return {}

    def defaults_with(self, n_envs: int) -> dict[str, Any]:
        """For a task that allows fewer environments: as much experience in each update."""
        return {"n_envs": n_envs}

    @property
    def training_wrappers(self) -> list[user_code.Part]:
        """`wrappers`, and any that the algorithm needs outside them."""
        return self.wrappers

    @property
    def info_gatherings(self) -> InfoKeys:
        keys: Any = self.info_keys
        return keys if isinstance(keys, dict) else dict.fromkeys(keys, "last")

    @classmethod
    def parse(cls, values: Mapping[str, Any], **defaults: Any) -> Self:
        rate = values.get("learning_rate")
        if isinstance(rate, Mapping) and not rate.keys() & {"start", "class_path"}:
            usual = defaults.get("learning_rate", cls.model_fields["learning_rate"].default)
            values = {**values, "learning_rate": {"start": getattr(usual, "start", usual), **rate}}
        values = {**defaults, **values}
        try:
            return cls.model_validate(values)
        except pydantic.ValidationError as error:
            problems = {problem["loc"][:1]: problem for problem in error.errors()}
            lines = [
                cls._explain(problem, values) for problem in [*problems.values()][:_MOST_PROBLEMS]
            ]
            raise OptionError("\n".join(lines)) from None

    def to_data(self) -> dict[str, Any]:
        """The options as a config would give them."""
        return self.describe(dict(self))

    @classmethod
    def describe(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Only among options is a function saved by its name, since only they import it again."""
        return {
            name: user_code.describe_option(name, value, name in cls.model_fields)
            for name, value in arguments.items()
        }

    @classmethod
    def _explain(cls, problem: Any, values: Mapping[str, Any]) -> str:
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        if not problem["loc"]:
            return f"{message}."
        name, *inner = problem["loc"]
        if name not in cls.model_fields:
            algorithm = cls.__name__.removesuffix("Options")
            return f"{algorithm} has no option '{name}'.{did_you_mean(str(name), cls.model_fields)}"
        if name == "compile":
            message = "it must be auto, true or false"
        elif inner and isinstance(values[name], Mapping):
            message = f"{inner[-1]}: {message}"
        return f"{name} cannot be {without_secrets(values[name])!r:.200}: {message}."
