import os

import imageio.v2 as imageio
import matplotlib
import numpy as np
import pytest

import kerasrl
from tests.toys import Random, assert_same_weights, fit, small

matplotlib.use("agg")


class Drawn(Random):
    render_mode = "rgb_array"

    def render(self):
        return np.full((16, 16, 3), 40 * self.t, np.uint8)


def test_record_video_films_an_episode_and_leaves_training_alone(tmp_path):
    filmed, plain = small(kerasrl.A2C), small(kerasrl.A2C)
    fit(filmed, Random, epochs=4, callbacks=[kerasrl.callbacks.RecordVideo(Drawn, tmp_path, every=2)])
    fit(plain, Random, epochs=4)
    assert_same_weights(filmed, plain)
    assert sorted(os.listdir(tmp_path)) == ["epoch-0002.mp4", "epoch-0004.mp4"]
    frames = imageio.mimread(tmp_path / "epoch-0002.mp4")
    assert [frame.mean() for frame in frames] == pytest.approx([40, 80, 120, 160, 200], abs=4)
    with pytest.raises(ValueError, match="rgb_array"):
        fit(plain, Random, callbacks=[kerasrl.callbacks.RecordVideo(Random, tmp_path)])


def test_plot_history(tmp_path):
    logs = {"steps": [1, 2], "episode_return": [np.nan, 4], "val_episode_return": [5, 6], "loss": [2, 1], "$^$": [0, 1]}
    first, second = kerasrl.plot_history(logs).axes
    assert [line.get_ydata()[1] for line in (*first.lines, *second.lines)] == [4, 6, 1]
    kerasrl.plot_history(logs, "$^$", tmp_path / "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="has no"):
        kerasrl.plot_history(logs, ["profit"])
