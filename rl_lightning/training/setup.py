"""The one place that edits a stock Trainer, for one call. It puts things back afterwards."""

import contextlib
import signal
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from rl_lightning.checkpoints.description import check_resumable, check_same_network
from rl_lightning.checkpoints.file import PathLike, read_checkpoint
from rl_lightning.checkpoints.policy import policy_weights
from rl_lightning.errors import EnvError
from rl_lightning.training import folders, host, lightning_internals, refusals
from rl_lightning.training.callbacks import stock
from rl_lightning.training.callbacks.clips import Clips
from rl_lightning.training.callbacks.console import Console
from rl_lightning.training.callbacks.curves import Curves
from rl_lightning.training.callbacks.experience import Experience, check_task
from rl_lightning.training.callbacks.imitating import Imitating
from rl_lightning.training.callbacks.pace import Pace
from rl_lightning.training.callbacks.progress_bar import StepProgressBar
from rl_lightning.training.callbacks.resuming import Resuming
from rl_lightning.training.callbacks.saving import RunCheckpoints
from rl_lightning.training.callbacks.scoring import Scoring
from rl_lightning.training.callbacks.stopping import Stopping
from rl_lightning.training.callbacks.updating import Updating
from rl_lightning.training.checkpoint_io import RunCheckpointIO
from rl_lightning.training.pacing import Pacing
from rl_lightning.training.run import RunState
from rl_lightning.training.session import Algorithm, Session

_EARLY = 10.0
"""A run that fails within this many seconds, with no checkpoint, leaves no folder."""
_NOT_THE_USERS_TO_MEND = (
    ".*LeafSpec",  # Lightning still uses a class that torch has deprecated.
    r"Found \d+ module\(s\) in eval mode",  # Only the loss runs in training mode.
    "Using ModelCheckpoint with manual optimization",
)


@contextlib.contextmanager
def session_of(
    trainer: Trainer, algorithm: Algorithm, run: RunState, ckpt_path: PathLike | None
) -> Iterator[Session]:
    """Begins before the Trainer has written or loaded anything."""
    if isinstance(trainer.strategy, DDPStrategy):  # A spawned process thinks that it is rank 0.
        trainer.strategy.set_world_ranks()
    refusals.check_trainer(trainer)
    options, path = algorithm.options, None if ckpt_path is None else str(ckpt_path)
    may_evaluate = trainer.limit_val_batches != 0
    pacing = Pacing.of(options, run.progress, algorithm.eval_source.time_limit, may_evaluate)
    with contextlib.ExitStack() as cleanup:
        session = Session(algorithm, run, pacing, cleanup, path)
        cleanup.enter_context(warnings.catch_warnings())
        for message in _NOT_THE_USERS_TO_MEND:
            warnings.filterwarnings("ignore", message)
        cleanup.enter_context(host.old_objects_frozen())
        for source in {algorithm.env_source, algorithm.eval_source}:
            cleanup.enter_context(source.pinned())
        algorithm.policy.eval()
        trainer.strategy.checkpoint_io = io = RunCheckpointIO(algorithm.description, run)
        if trainer.state.fn == TrainerFn.FITTING:
            _prepare_fit(trainer, session, io)
        else:
            if path is not None:
                io.to_load = read_checkpoint(path)
                check_same_network(algorithm.description, io.to_load, path)
                states = io.to_load.get("callbacks", {})
                for key in [key for key in states if key.startswith(RunCheckpoints.__name__)]:
                    del states[key]  # Or Lightning would warn that it is missing.
            cleanup.enter_context(_installed(trainer, session, [Scoring(session)], []))
        try:
            yield session
        except BaseException as error:
            if trainer.strategy.launcher and not isinstance(error, SystemExit):
                # The other ranks would wait for this one for half an hour.
                trainer.strategy.launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
            raise


def _prepare_fit(trainer: Any, session: Session, io: RunCheckpointIO) -> None:
    algorithm, run, enter = session.algorithm, session.run, session.cleanup.enter_context
    options, description, path = algorithm.options, algorithm.description, session.ckpt_path
    folder = None
    if path is not None:
        io.to_load = read_checkpoint(path)
        session.changes = check_resumable(description, io.to_load, path, trainer.world_size)
        if folder := folders.reopen(trainer, session, io.to_load):
            io.to_load = read_checkpoint(path)  # Until the lock was ours, it could be saved again.
        stock.amend_states(io.to_load, path, is_branch=folder is None)
    check_task(session, trainer.world_size)
    is_new = path is None and not run.progress.timesteps
    if options.init_from and is_new:
        donor = read_checkpoint(options.init_from)
        check_same_network(description, donor, options.init_from)
        algorithm.policy.load_state_dict(policy_weights(donor))
        own, saved = algorithm.state_dict(), donor["state_dict"]
        for name in own.keys() & saved.keys():  # Such as critics beside the policy.
            if own[name].shape == saved[name].shape:
                own[name].copy_(saved[name])

    is_real = not trainer.fast_dev_run
    saver = RunCheckpoints(session) if trainer.checkpoint_callbacks and is_real else None
    stopping = Stopping(session)
    has_clips = options.video_freq and trainer.is_global_zero and is_real
    first = [
        *(kind(session) for kind in (Scoring, Experience, Console, Updating, Curves, Pace)),
        *([Clips(session, trainer)] if has_clips else []),
        stopping,
        Resuming(session, saver),
        adapter := stock.StockAdapter(session),
        *([Imitating(session)] if is_new and options.demonstrations is not None else []),
    ]
    last = [*algorithm.own_callbacks(), *filter(None, [saver])]
    trainer.callbacks = [each for each in trainer.callbacks if not _is_replaced(each)]
    enter(_installed(trainer, session, first, last))

    def after_block() -> None:
        lightning_internals.set_step_counters(trainer, run.progress)  # It has counted a batch.
        adapter.save_by_the_clock(trainer)
        stopping.agree(trainer)
        if not session.pacing.is_at_epoch_end:
            is_asked = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
            is_final = is_asked and loop.epoch_loop.done
            if saver is not None:
                saver.save_if_due(trainer, is_final=is_final)
            if is_final:
                stock.skip_monitors(trainer, session.cleanup)

    def after_epoch() -> None:
        stopping.agree(trainer)
        if saver is not None:
            saver.save_if_due(trainer)

    loop, after = trainer.fit_loop, lightning_internals.after_all_hooks
    enter(after(loop, "on_advance_start", lambda: stopping.agree(trainer)))
    enter(after(loop.epoch_loop, "on_advance_end", after_block))
    enter(after(loop, "on_advance_end", after_epoch))
    if loop.max_epochs is None:  # It would warn, and stop after 1,000. Our budget rules instead.
        loop.max_epochs = -1
    for name in ("log_every_n_steps", "limit_val_batches", "enable_autolog_hparams"):
        session.cleanup.callback(setattr, trainer, name, getattr(trainer, name))
    trainer.num_sanity_val_steps, trainer.val_check_interval = 0, 1  # `Pace` decides when.

    ranks = {"strategy": "ddp", "devices": trainer.num_devices, "num_nodes": trainer.num_nodes}
    ranks = ranks if trainer.world_size > 1 else {}
    run.settings.setdefault("trainer", {"precision": trainer.precision, **ranks})
    if trainer.is_global_zero and is_real and (saver or trainer.loggers):
        enter(_discarded_on_failure(trainer, session, folder, io))
    else:
        run.folder = None


@contextlib.contextmanager
def _discarded_on_failure(
    trainer: Trainer, session: Session, reopened: folders.RunFolder | None, io: RunCheckpointIO
) -> Iterator[None]:
    folder, began = folders.claim(trainer, session, reopened, io.to_load), time.monotonic()
    try:
        yield
    except BaseException as error:
        is_early = isinstance(error, EnvError) and time.monotonic() - began < _EARLY
        if is_early or not session.run.progress.logged_at:
            folders.discard_if_unused(trainer, folder)
        raise


@contextlib.contextmanager
def _installed(
    trainer: Any, session: Session, first: Sequence[Callback], last: Sequence[Callback]
) -> Iterator[None]:
    """Those that save stay, for `ckpt_path="best"` and for a later `save_checkpoint`."""
    bars = [each for each in trainer.callbacks if type(each) in (RichProgressBar, TQDMProgressBar)]
    added = [*first, *last, *(StepProgressBar(session) for _ in bars)]  # Those count batches.
    others = [each for each in trainer.callbacks if each not in bars]
    trainer.callbacks = stock.savers_last([*first, *others, *added[len(first) :]])
    try:
        yield
    finally:
        gone = [each for each in added if not isinstance(each, Resuming | RunCheckpoints)]
        trainer.callbacks = [*bars, *(each for each in trainer.callbacks if each not in gone)]


def _is_replaced(callback: Callback) -> bool:
    return isinstance(callback, Resuming | RunCheckpoints) or stock.is_default(callback)
