"""The environments that options name, and the defaults that suit them."""

from typing import Any, TypeVar

from rl_lightning import seeding
from rl_lightning.envs.factory import evaluated_on
from rl_lightning.envs.source import EnvSource
from rl_lightning.policies.encoders import has_only_large_images
from rl_lightning.training.options import Options

Own = TypeVar("Own", bound=Options)


@seeding.globals_restored()
def open_task(options: Own, given: dict[str, Any]) -> tuple[Own, EnvSource, EnvSource]:
    """`given` is what `options` were parsed from. Returns sources to train and to evaluate on."""
    shared = options.info_gatherings, options.n_workers
    source = EnvSource(options.env, options.env_kwargs, options.training_wrappers, *shared)
    evaluated = source
    if options.eval_env not in (None, options.env) or options.eval_env_kwargs:
        env, kwargs = evaluated_on(dict(options))
        evaluated = EnvSource(env, kwargs, options.wrappers, *shared, "eval_env_kwargs")
        evaluated.require_like(source, "eval_env")

    given = given | dict.fromkeys(source.normalizations, True)
    defaults = options.suited_defaults(source)
    if options.demonstrations is not None:
        is_deep = has_only_large_images(source.layout)  # Its own rate is lower still.
        own = options.defaults_for_a_clone(source) | (
            {"cloning_steps": 0} if options.init_from else {}
        )
        defaults = own | defaults if is_deep else defaults | own
    options = options.parse(given, **defaults)
    if "n_envs" not in given and (most := source.most_instances(options.n_envs)) < options.n_envs:
        options = options.parse(given, **defaults | options.defaults_with(most))
    return options, source, evaluated
