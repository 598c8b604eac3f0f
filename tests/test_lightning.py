"""Lightning's own callbacks, loggers and calls do what it documents, or are refused by name."""

import csv
import inspect
import shutil
import time
import warnings
from datetime import timedelta
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
from helpers import (
    BEST,
    DISCRETE,
    LAST,
    RUN,
    StopAt,
    after_blocks,
    assert_same,
    assert_same_run,
    cli,
    curves,
    fit,
    quiet_fit,
    saved,
    small,
    small_flags,
    trainer,
)
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset
from toy_envs import Counter, Masked

from rl_lightning import PPOModule, load_policy, plot
from rl_lightning.errors import OptionError

REFUSED = {
    "BackboneFinetuning": {},
    "BaseFinetuning": {},
    "BatchSizeFinder": {},
    "GradientAccumulationScheduler": {"scheduling": {0: 2}},
    "LearningRateFinder": {},
    "ModelPruning": {"pruning_fn": "l1_unstructured"},
    "SpikeDetection": {},
    "StochasticWeightAveraging": {"swa_lrs": 0.1},
    "ThroughputMonitor": {"batch_size_fn": len},
}
WORKING = {
    "DeviceStatsMonitor": {"cpu_stats": True},
    "EarlyStopping": {"monitor": "eval/episode_return", "mode": "max", "patience": 9},
    "EMAWeightAveraging": {"decay": 0.9, "update_every_n_steps": 2},
    "LambdaCallback": {},
    "LearningRateMonitor": {},
    "ModelCheckpoint": {"monitor": "eval/episode_return", "mode": "max", "save_top_k": 2},
    "ModelSummary": {"max_depth": 2},
    "RichModelSummary": {"max_depth": 2},
    "Timer": {"duration": timedelta(hours=1)},
    "WeightAveraging": {},
}
TESTED_ELSEWHERE = {
    "BasePredictionWriter",
    "OnExceptionCheckpoint",
    "RichProgressBar",
    "TQDMProgressBar",
}


def test_no_stock_callback_is_left_out():
    names = {name for name in stock.__all__ if inspect.isclass(getattr(stock, name))}
    bases = {"Callback", "Checkpoint", "ProgressBar"}
    assert names - bases == {*REFUSED, *WORKING, *TESTED_ELSEWHERE}


@pytest.mark.parametrize("name", REFUSED)
def test_a_callback_that_cannot_work_is_refused_before_training(name):
    module = small("ppo")
    with pytest.raises(OptionError, match=f"{name} cannot work here"):
        fit(module, callbacks=[getattr(stock, name)(**REFUSED[name])])
    assert not RUN.exists()


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
@pytest.mark.parametrize("name", WORKING)
def test_a_run_with_a_stock_callback_resumes_exactly(name):
    def run(*stop, **arguments):
        callback = getattr(stock, name)(**WORKING[name])
        module = small("ppo", learning_rate=0.01, normalize_observations=True)
        fit(module, callbacks=[callback, *stop], **arguments)
        return getattr(callback, "wait_count", None)

    whole = run(default_root_dir="whole")
    run(StopAt(100))
    run(StopAt(300), ckpt_path=LAST)
    assert run(ckpt_path=LAST) == whole
    assert_same_run(RUN, "whole" / RUN, with_curves=False)


def test_weights_are_averaged_over_all_updates_and_the_best_are_those_that_were_scored():
    history = []

    class Note(stock.Callback):
        def on_update_end(self, trainer, module, update):
            history.append(module.policy.actor[0].weight.detach().clone())

    fit(
        small("ppo", learning_rate=0.01, eval_freq=999), callbacks=[stock.WeightAveraging(), Note()]
    )
    for path in (BEST, LAST):
        torch.testing.assert_close(load_policy(path).actor[0].weight, torch.stack(history).mean(0))


def test_a_checkpoint_for_every_so_many_updates():
    saver = stock.ModelCheckpoint("own", "{step}", every_n_train_steps=25, save_top_k=-1)
    fit(small("ppo"), callbacks=[saver])  # A block has four.
    assert {path.stem for path in Path("own").iterdir()} == {"step=28", "step=52", "step=76"}
    fit(small("ppo"), "own/step=28.ckpt")
    assert_same_run(RUN.with_name("version_1"), RUN, with_curves=False)


@pytest.mark.parametrize(("seconds", "count"), [(0.005, 4), (999, 0)])
def test_a_checkpoint_by_the_clock(seconds, count):
    saver = stock.ModelCheckpoint(
        "own", train_time_interval=timedelta(seconds=seconds), save_top_k=-1
    )
    slow = after_blocks(lambda _: time.sleep(0.01))
    fit(small("ppo", total_timesteps=128), callbacks=[slow, saver])
    assert len(list(Path().glob("own/*.ckpt"))) == count


def test_a_resumed_copy_leaves_the_first_runs_files_alone():
    def saver():
        return stock.ModelCheckpoint("own", save_last=True)

    fit(small("ppo"), callbacks=[saver()], max_epochs=1)
    before = {path: path.read_bytes() for path in Path("own").iterdir()}
    shutil.copy(LAST, "copy.ckpt")
    with pytest.warns(match="is not empty"):
        fit(small("ppo"), "copy.ckpt", callbacks=[saver()])
    assert before == {path: path.read_bytes() for path in before}
    assert len(list(Path("own").iterdir())) == 4


def test_a_checkpoint_goes_to_a_url_and_comes_back(capsys):
    url = f"memory://{Path.cwd().name}"
    fit(small("dqn"), callbacks=[stock.ModelCheckpoint(url, "{epoch}", save_top_k=-1)])
    assert len(fsspec.filesystem("memory").ls(url)) == 3
    assert [path.name for path in Path().iterdir()] == ["lightning_logs"]
    assert_same(load_policy(f"{url}/epoch=2.ckpt").state_dict(), load_policy(LAST).state_dict())
    cli("fit", "--ckpt_path", f"{url}/epoch=0.ckpt")
    assert_same_run(RUN.with_name("version_1"), RUN, with_curves=False)
    with pytest.raises(SystemExit, match="Cannot read the checkpoint memory://"):
        cli("test", "--ckpt_path", f"{url}/none.ckpt")


def halves(module):
    return list(module.policy.actor.parameters()), list(module.policy.critic.parameters())


class TwoOptimisers(PPOModule):
    def configure_optimizers(self):
        return [
            torch.optim.Adam(half, rate)
            for half, rate in zip(halves(self), (1e-4, 1e-2), strict=True)
        ]


class TwoGroups(PPOModule):
    def configure_optimizers(self):
        actor, critic = halves(self)
        return torch.optim.Adam([{"params": actor}, {"params": critic, "lr": 1e-2}], 1e-4)


@pytest.mark.parametrize("cls", [TwoOptimisers, TwoGroups])
def test_own_optimisers_and_groups_step_at_their_own_rates(cls, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    options = dict(cls=cls, learning_rate="lin_0.003", max_grad_norm=0.01)
    before = halves(small("ppo", **options))
    module = quiet_fit(small("ppo", total_timesteps=1, n_epochs=1, batch_size=None, **options))
    moves = [
        (new[-1] - old[-1]).abs().max().item()
        for new, old in zip(halves(module), before, strict=True)
    ]
    assert moves == pytest.approx([1e-4, 1e-2], rel=0.01)

    whole = fit(small("ppo", compile=True, **options), default_root_dir="whole")
    assert "traced acting and updates" in capsys.readouterr().out
    rates = [group["lr"] for each in whole.trainer.optimizers for group in each.param_groups]
    assert rates == pytest.approx([1e-4 * 0.04, 1e-2 * 0.04])
    slow = stock.LambdaCallback(on_after_backward=lambda *_: None)
    eager = quiet_fit(small("ppo", **options), callbacks=[slow])
    torch.testing.assert_close(whole.state_dict(), eager.state_dict(), atol=1e-4, rtol=1e-4)
    fit(small("ppo", compile=True, **options), callbacks=[StopAt(200)])
    fit(small("ppo", compile=True, **options), LAST)
    assert_same_run(RUN, "whole" / RUN)


@pytest.mark.parametrize("algorithm", DISCRETE)
def test_a_callback_hears_of_each_episode_and_update(algorithm):
    class Ears(stock.Callback):
        def __init__(self):
            self.lengths, self.steps, self.losses, self.collections = [], [], [], []

        def on_steps_collected(self, trainer, module):
            self.collections.append(module.num_timesteps)

        def on_episode_end(self, trainer, module, episode):
            self.lengths.append(episode.length)
            module.log("own", 1.0)

        def on_update_end(self, trainer, module, update):
            self.steps.append(trainer.global_step)
            self.losses.append(update.figures["loss"])

    module = fit(small(algorithm, Counter, log_freq=9999, eval_freq=0), callbacks=[ears := Ears()])
    assert ears.lengths == [3] * module.progress.episodes
    assert curves()["own"] == [(module.num_timesteps, 1)]
    assert ears.steps == list(range(1, module.num_updates + 1))
    assert set(np.diff([0, *ears.collections])) == {dict(dqn=6, ppo=32, reinforce=9)[algorithm]}
    assert curves()["train/loss"][0][1] == pytest.approx(np.mean(ears.losses))
    assert_same(module.state_dict(), quiet_fit(small(algorithm, Counter)).state_dict())


def test_validate_and_predict():
    module, runner = fit(small("ppo", Masked, eval_freq=999)), trainer(logger=False)
    (figures,) = runner.validate(module, verbose=False)
    assert figures["eval/episode_return"] == module.progress.last_evaluation

    written = []

    class Writer(stock.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, *_):
            written.extend(prediction)

    rows = TensorDataset(torch.zeros(4, 1), torch.eye(4))
    with warnings.catch_warnings(action="ignore"):  # Of too few workers.
        trainer(logger=False, callbacks=[Writer()]).predict(module, DataLoader(rows, 3))
    assert written == [1, 2, 3, 4]
    (episodes,) = runner.predict(module, ckpt_path=BEST)
    (figures,) = runner.test(module, verbose=False)
    assert np.mean([episode.score for episode in episodes]) == figures["test/episode_return"]


@pytest.mark.parametrize("hook", ["optimizer_step", "on_before_zero_grad"])
def test_a_hook_that_would_never_run_is_refused(hook):
    with pytest.raises(OptionError, match=f"Own.{hook} only under automatic"):
        fit(small("ppo", cls=type("Own", (PPOModule,), {hook: lambda *_: None})))


def test_a_test_restores_the_state_of_a_callback():
    fit(small("ppo"), callbacks=[before := stock.EarlyStopping("train/loss")])
    runner = trainer(logger=False, callbacks=[after := stock.EarlyStopping("train/loss")])
    runner.test(small("ppo"), ckpt_path=LAST, verbose=False)
    assert after.best_score == before.best_score < np.inf


def test_epochs_that_the_trainer_cuts_short_do_not_end_the_saving():
    fit(small("ppo"), default_root_dir="whole")
    fit(small("ppo"), limit_train_batches=3, log_every_n_steps=1)
    assert_same_run(RUN, "whole" / RUN, with_curves=False)


def test_a_trainer_is_left_as_it_was():
    bar = stock.TQDMProgressBar()
    runner = trainer(callbacks=[bar], enable_progress_bar=True, log_every_n_steps=7)
    runner.fit(small("dqn"))
    assert (runner.progress_bar_callback, runner.log_every_n_steps) == (bar, 7)
    assert runner.limit_val_batches == 1


def test_plot_reads_a_csv_log():
    fit(small("ppo"), default_root_dir="events")
    fit(small("ppo"), logger=CSVLogger("table"))
    with ("table" / RUN / "metrics.csv").open("a") as file:
        file.write("0,12")
    tables = []
    for name in ("events", "table"):
        plot([name], f"{name}.csv", x="episodes")
        rows = list(csv.DictReader(Path(f"{name}.csv").read_text().splitlines()))
        tables.append([float(row[key]) for row in rows for key in ("episodes", "value")])
    assert tables[1] == pytest.approx(tables[0])
    assert len(tables[0]) > 10
    with pytest.raises(OptionError, match="holds no times"):
        plot(["table"], "times.csv", x="time")


@pytest.mark.filterwarnings("ignore")
def test_mlflow_gets_a_run_for_each_seed_with_options_curves_and_the_model(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    store = f"sqlite:///{Path.cwd()}/store.db"
    logger = (
        f"{{class_path: MLFlowLogger, init_args: {{tracking_uri: '{store}', log_model: true}}}}"
    )
    flags = [*small_flags("ppo", gamma=0.9), f"--trainer.logger={logger}"]
    cli("seeds", *flags, "--seeds=2", "--jobs=1", "--episodes=1", "--output=runs")
    client = MlflowClient(store)
    runs = client.search_runs([client.get_experiment_by_name("lightning_logs").experiment_id])
    assert sorted(run.data.params["seed_everything"] for run in runs) == ["0", "1"]
    for run in runs:
        assert (run.info.status, run.data.params["gamma"]) == ("FINISHED", "0.9")
        folder = Path(f"runs/seed_{run.data.params['seed_everything']}") / RUN
        for tag in ("train/loss", "eval/episode_return"):
            logged = {
                each.step: each.value for each in client.get_metric_history(run.info.run_id, tag)
            }
            assert logged == pytest.approx(dict(curves(folder)[tag]))
        model = client.download_artifacts(run.info.run_id, "best/best.ckpt")
        assert_same(
            saved(model)["state_dict"], saved(folder / "checkpoints/best.ckpt")["state_dict"]
        )


@pytest.mark.filterwarnings("ignore")
def test_weights_and_biases_gets_a_run_for_each_seed(monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    logger = "--trainer.logger={class_path: WandbLogger, init_args: {log_model: true}}"
    try:
        cli("seeds", *small_flags("ppo"), logger, "--seeds=2", "--jobs=1", "--episodes=1")
    finally:
        wandb.teardown()
    records = [path.read_bytes() for path in Path("wandb").glob("offline-run-*/*.wandb")]
    assert len(records) == 2
    for text in (b"gae_lambda", b"eval/episode_return", b"train/loss", b"best.ckpt"):
        assert all(text in record for record in records), text
