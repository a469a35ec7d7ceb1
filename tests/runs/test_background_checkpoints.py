"""Checkpoints that are written while training continues."""

import errno
import shutil
from pathlib import Path
from threading import Event

import pytest
from support.tiny_models import read_run_record

import rollforge
from rollforge import RollforgeError
from rollforge.learner import learner


def test_checkpoint_has_the_state_of_its_step_although_training_continues(job, monkeypatch):
    job |= {"steps": 5, "checkpoint_every": 2}
    rollforge.train(**job | {"out": "expected"})
    may_write = Event()
    save_state = learner.save_state
    monkeypatch.setattr(learner, "save_state", lambda *arguments: may_write.wait(60) and save_state(*arguments))
    reported_checkpoints = []

    class Callback:
        def on_checkpoint(self, trainer, directory):
            reported_checkpoints.append(directory.name)

    with rollforge.Trainer(**job, async_checkpoint=True, callbacks=[Callback()]) as trainer:
        for _ in range(3):
            trainer.step()
        assert not Path("run/checkpoints/step-000002").exists()
        may_write.set()
        trainer._run.wait_for_checkpoint()
        shutil.copytree("run/checkpoints/step-000002", "second")
        trainer.train()
    assert reported_checkpoints[-1] == "step-000005"
    assert read_run_record("run") == read_run_record("expected")
    for checkpoint in list(Path("run/checkpoints").iterdir()):
        checkpoint.rename(checkpoint.name)
    Path("second").rename("run/checkpoints/step-000002")
    rollforge.train(**job | {"steps": 6})
    rollforge.train(**job | {"steps": 6, "out": "expected"})
    assert read_run_record("run") == read_run_record("expected")


def test_failed_background_write_ends_the_run(job, monkeypatch):
    def fail_to_write(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(learner, "save_state", fail_to_write)
    with pytest.raises(RollforgeError, match=r"step-000001"):
        rollforge.train(**job, async_checkpoint=True, checkpoint_every=1)
    assert list(Path("run/checkpoints").iterdir()) == []
