"""The cluster scripts' dry runs. `test_command_line` runs `launch/local.sh` for real."""

import shlex

import pytest

from tests.small import finish, start

AWKWARD = '--workdir=gs://bucket/it\'s a $(run) `too`; "quoted" *'
SLICE = ["--name=pod", "--zone=zone-a", "--dry-run"]


def commands(*words):
    return [shlex.split(line) for line in finish(start(words)).splitlines()]


def test_slurm_gives_each_gpu_a_process_and_keeps_arguments_whole():
    (sbatch,) = commands(
        "launch/slurm.sh", "--nodes=2", "--gpus=8", "--partition=a b", "--dry-run", "--", AWKWARD
    )
    assert {"--nodes=2", "--ntasks-per-node=8", "--gres=gpu:8", "--partition=a b"} <= set(sbatch)
    assert shlex.split(sbatch[-1].removeprefix("--wrap="))[-2:] == [AWKWARD, "--config.runtime.cluster=true"]


def test_a_preempted_pod_is_deleted_created_installed_and_run():
    steps = commands("launch/tpu.sh", "resume", *SLICE, "--spot", "--", "--config=sine", AWKWARD)
    gcloud = [words for words in steps if words[0] == "gcloud"]
    assert [words[4] for words in gcloud] == ["delete", "create", "describe", "scp", "ssh", "ssh"]
    assert "--spot" in gcloud[1] and "--worker=all" in gcloud[-1]
    assert shlex.split(gcloud[-1][-1].removeprefix("--command="))[-2] == AWKWARD


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["launch/tpu.sh", "resume", *SLICE, "--", "--config=sine"], "needs --workdir=gs://"),
        (["launch/tpu.sh", "create", *SLICE, "--name=a;b"], "--name must be"),
        (["launch/slurm.sh", "--dry-run"], "after --"),
        (["launch/local.sh", "none", "--config=sine"], "Usage"),
    ],
)
def test_a_mistake_is_named(words, message):
    assert message in finish(start(words), 2)
