"""A `gs://` work directory, against a bucket in memory."""

import contextlib
from unittest import mock

import pytest
from etils import epath
from tensorboardX import record_writer

from ebml_jax.training.progress import Progress

RUN = epath.Path("gs://bucket/run")


class Unavailable(Exception):
    """Like the errors of Google's client, it is no `OSError`."""


@pytest.mark.parametrize("good_uploads", [0, 1])
def test_a_failed_upload_of_events_gets_one_warning_and_the_run_goes_on(good_uploads, monkeypatch, caplog):
    blob = mock.Mock(spec=["write", "flush", "close"])
    blob.flush.side_effect = [None] * good_uploads + [Unavailable("503 Try later\nDetails")] * 9
    monkeypatch.setitem(record_writer.REGISTERED_FACTORIES, "gs", mock.Mock(open=lambda _: blob))
    with contextlib.closing(Progress(RUN, 0, 2)) as progress:
        for step in (1, 2):
            progress.record({"step": step, "loss/learner": 0.5})
    assert caplog.text.count("(503 Try later)") == 1
