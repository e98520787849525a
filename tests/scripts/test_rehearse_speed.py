"""kernels/rehearse_speed.py."""

import pytest
import rehearse_speed
from cases import DEVICE
from measuring import rehearsal

from tel_triton.bench import results, speed


@pytest.mark.skipif(DEVICE == "cuda", reason="is about machines with no GPU")
@pytest.mark.kernels
def test_it_runs_the_kernels_and_labels_its_files(tmp_path, launches, instant_timer, monkeypatch):
    shorter = speed.SMOKE._replace(batches=1, rivals=("dense_eager",), steps=("forward",))
    monkeypatch.setattr(speed, "SMOKE", shorter)
    rehearse_speed.main([str(tmp_path), "--dtype=tf32"])

    assert launches
    files = {path.name for path in tmp_path.iterdir()}
    assert files == {"speed.csv", "speed.png", "speed_details.png"}
    frame = results.read(tmp_path / "speed.csv")
    labels = frame[["device", "dtype", "status"]].drop_duplicates()
    assert labels.to_numpy().tolist() == [[rehearsal.LABEL, "tf32", "ok"]]
