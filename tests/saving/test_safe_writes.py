"""Other writers, kills, full disks, unreliable URLs, and files that lack a part or point elsewhere."""

import contextlib
import errno
import os
import subprocess
import sys
import tempfile
import tracemalloc
import zipfile

import fsspec
import h5py
import keras
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from gymnasium import spaces
from keras.callbacks import BackupAndRestore, LambdaCallback, ModelCheckpoint

import kerasrl
from kerasrl.saving import files, remote, replay_file, staging
from tests.toys import Random, fit, small

NAMES = ["agent.keras", "agent.weights.h5"]
linux = pytest.mark.skipif(sys.platform != "linux", reason="Uses Linux's limits and nameless files")


def make(rows=0, width=3):
    agent = small(
        kerasrl.DQN,
        observation_space=spaces.Box(-1, 1, (width,)),
        action_space=spaces.Discrete(2),
        replay=kerasrl.ReplayBuffer(4000),
    )
    if rows:
        frames, zeros = np.random.default_rng(0).random((rows + 1, width), "f"), np.zeros(rows, int)
        steps = {"action": zeros, "reward": zeros * 1.0, "terminated": zeros > 0}
        agent.replay.extend({"observation": frames[:-1], "next_observation": frames[1:], **steps})
    return agent


@pytest.fixture(scope="module")
def agent():
    return make(4000)


def write(agent, path):
    (agent.save if str(path).endswith(".keras") else agent.save_weights)(path)
    return path


class Share(LocalFileSystem):
    """Writes in place, and hides errors from `exists`, as a network share does."""

    protocol, timeouts, exists = "share", 0, fsspec.AbstractFileSystem.exists

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("share://")

    def info(self, path, **options):
        if Share.timeouts:
            Share.timeouts -= 1
            raise TimeoutError
        return super().info(path, **options)


@pytest.fixture
def share(tmp_path, monkeypatch):
    fsspec.register_implementation("share", Share, clobber=True)
    monkeypatch.setattr(remote, "_PAUSES", (0, 0))
    monkeypatch.setattr(Share, "timeouts", 0)
    return f"share://{tmp_path}"


def test_writers_to_one_path_do_not_meet(tmp_path):
    with files.writing(str(tmp_path / "a")) as slow:
        slow.write_text("slow")
        with files.writing(str(tmp_path / "a")) as fast:
            fast.write_text("fast")
        assert (tmp_path / "a").read_text() == "fast"
    assert (tmp_path / "a").read_text() == "slow"
    assert os.listdir(tmp_path) == ["a"]


HOLD = """
import pathlib, runpy, sys
with runpy.run_path(sys.argv[1])["folder"](pathlib.Path(sys.argv[2])) as stage:
    print(stage.name, flush=True)
    input()
"""


@linux
def test_staging_is_cleared_once_its_writer_is_dead(tmp_path):
    def after_a_write():
        with files.writing(str(tmp_path / "a")) as staged:
            staged.touch()
        return set(os.listdir(tmp_path))

    command = [sys.executable, "-c", HOLD, staging.__file__, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        stage = writer.stdout.readline().strip()
        os.utime(tmp_path / stage, (0, 0))
        assert after_a_write() == {"a", stage}
        writer.kill()
    assert after_a_write() == {"a"}


@linux
@pytest.mark.parametrize("name", NAMES)
def test_a_disk_that_fills_at_any_point(agent, name, tmp_path):
    import resource

    before, limits = write(agent, tmp_path / name).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for size in np.linspace(1, len(before) - 200, 12, dtype=int):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            with pytest.raises(OSError) as caught:
                write(agent, tmp_path / name)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert caught.value.errno == errno.EFBIG
        assert (os.listdir(tmp_path), (tmp_path / name).read_bytes()) == ([name], before)


@linux
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("scheme", ["", "share://"])
def test_the_replay_is_never_in_the_temporary_folder(agent, name, scheme, share, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    seen, checksum = [], replay_file._checksum
    monkeypatch.setattr(replay_file, "_checksum", lambda a: seen.append([*temporary.rglob("*.*")]) or checksum(a))
    path, loaded = write(agent, f"{scheme}{tmp_path}/{name}"), make()
    loaded.load_weights(path)
    assert len(loaded.replay) == 4000
    if name == "agent.keras":
        assert len(kerasrl.load_agent(path).replay) == 4000
    assert seen and not any(seen)


def test_saving_does_not_copy_the_replay(tmp_path):
    agent = make(4000, width=1000)
    for name in NAMES:
        tracemalloc.start()
        write(agent, tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 4e6 < 16e6 < (tmp_path / name).stat().st_size


@linux
def test_a_file_that_is_replaced_keeps_its_permissions(agent, tmp_path):
    def write_folder():
        with files.writing(str(tmp_path / "folder")) as staged:
            (staged / "inner").mkdir(parents=True)
            (staged / "inner" / "a").touch()

    write_folder()
    paths = [write(agent, tmp_path / name) for name in NAMES] + [tmp_path / "folder/inner/a"]
    for path in paths:
        path.chmod(0o640)
        os.utime(path, (0, 0))
    (tmp_path / "folder/inner").chmod(0o700)
    write_folder()
    assert [write(agent, tmp_path / name) for name in NAMES] == paths[:2]
    assert [path.stat().st_mode & 0o777 for path in [*paths, tmp_path / "folder/inner"]] == [0o640] * 3 + [0o700]
    assert all(path.stat().st_mtime > 0 for path in paths)


def test_a_file_where_a_folder_should_be_stops_the_whole_write(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("mine")
    with pytest.raises(NotADirectoryError, match="it is a file"), files.writing(str(tmp_path)) as staged:
        (staged / "b").mkdir(parents=True)
        (staged / "a").write_text("new")
    assert [(tmp_path / name).read_text() for name in "ab"] == ["mine"] * 2


@pytest.mark.parametrize("name", ["seeds=[1, 2]", "seeds=*"])
def test_a_url_is_never_a_pattern(name, tmp_path):
    system, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    system.pipe(f"{root}/seeds=1/a", b"another run's")
    url = f"memory:/{root}/{name}/a"
    files.require_usable(url)
    for text in (b"old", b"new"):
        with files.writing(url) as staged:
            staged.write_bytes(text)
    with files.opened(url) as file:
        assert file.read() == b"new"
    files.remove(url)
    assert {path: system.cat_file(path) for path in system.find(root)} == {f"{root}/seeds=1/a": b"another run's"}


@contextlib.contextmanager
def edited(path, member):
    """An HDF5 file to change: the file itself, or a member of it."""
    if path.suffix == ".h5":
        with h5py.File(path, "a") as file:
            yield file
        return
    with zipfile.ZipFile(path) as archive:
        members, local = {n: archive.read(n) for n in archive.namelist()}, archive.extract(member, path.parent)
    with h5py.File(local, "a") as file:
        yield file
        is_empty = not len(file)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            if name != member:
                archive.writestr(name, data)
        if not is_empty:
            archive.write(local, member)


def assert_refused(path, message):
    loaders = [make().load_weights, lambda path: keras.saving.load_weights(make(), path)]
    loaders += [kerasrl.load_agent, keras.saving.load_model] * (path.suffix == ".keras")
    for load in loaders:
        with pytest.raises(ValueError, match=message):
            load(path)


def member_of(key):
    return "model.weights.h5" if key.startswith("vars") else "assets/replay.h5"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("key", ["kerasrl_replay", "kerasrl_replay/reward", "vars/optimizer.optimizer.2"])
def test_a_missing_part_is_an_error(agent, name, key, tmp_path):
    with edited(write(agent, tmp_path / name), member_of(key)) as file:
        del file[key]
    assert_refused(tmp_path / name, "should hold|is missing")
    if key == "kerasrl_replay":
        make().load_weights(tmp_path / name, training_state=False)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("kerasrl_replay", "external"),
        ("kerasrl_replay/reward", "storage"),
        ("kerasrl_replay/reward", "virtual"),
        ("vars/optimizer.optimizer.2", "soft"),
    ],
)
def test_links_are_refused(agent, name, key, kind, tmp_path):
    other = str(write(agent, tmp_path / "other.weights.h5"))
    with edited(write(agent, tmp_path / name), member_of(key)) as file:
        file.move(key, "moved")
        if kind == "storage":
            file.create_dataset(key, (4000,), "f", external=[(other, 0, 16000)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((4000,), "f")
            layout[:] = h5py.VirtualSource(other, key, (4000,))
            file.create_virtual_dataset(key, layout)
        else:
            file[key] = h5py.SoftLink("/moved") if kind == "soft" else h5py.ExternalLink(other, key)
    assert_refused(tmp_path / name, "Not allowed")


def test_a_timeout_is_never_a_missing_file(share, tmp_path):
    (tmp_path / "a").touch()
    Share.timeouts = 2
    assert files.exists(f"{share}/a") and not files.exists(f"{share}/b")
    Share.timeouts = 3
    with pytest.raises(TimeoutError):
        files.exists(f"{share}/a")


def test_a_failed_upload_keeps_the_old_file(agent, share, tmp_path, monkeypatch):
    def half(self, source, target):
        self.pipe_file(target, b"half")
        raise ConnectionError

    (tmp_path / ".kerasrl-1-abc.partial").touch()
    write(agent, f"{share}/agent.keras")
    before = (tmp_path / "agent.keras").read_bytes()
    monkeypatch.setattr(Share, "put_file", half)
    with pytest.raises(ConnectionError):
        write(agent, f"{share}/agent.keras")
    assert (os.listdir(tmp_path), (tmp_path / "agent.keras").read_bytes()) == (["agent.keras"], before)


def test_a_share_that_will_not_rename_over_a_file(share, tmp_path, monkeypatch):
    monkeypatch.setattr(Share, "mv", lambda self, source, target: os.link(source, target) or os.remove(source))
    for text in ("old", "new"):
        with files.writing(f"{share}/a") as staged:
            staged.write_text(text)
    assert (os.listdir(tmp_path), (tmp_path / "a").read_text()) == (["a"], "new")


@pytest.mark.parametrize("prefix", ["file://", "simplecache::file://", "simplecache::memory://", "share://"])
def test_urls_give_the_latest_file(prefix, share, tmp_path):
    url = f"{prefix}{tmp_path}/new/folder/a"
    files.require_usable(url)
    for text in (b"old", b"new"):
        with files.writing(url) as staged:
            staged.write_bytes(text)
        with files.opened(url) as file:
            assert file.read() == text
    files.remove(url)
    assert not files.exists(url)


@pytest.mark.parametrize(
    "saver",
    [
        lambda root: ModelCheckpoint(f"{root}/file/a.keras"),
        lambda root: ModelCheckpoint(f"{root}/file/{{epoch}}/a.keras"),
        lambda root: ModelCheckpoint(f"{root}/folder.keras"),
        lambda root: ModelCheckpoint(f"share://{root}/folder.keras"),
        lambda root: ModelCheckpoint("nonsense://a.keras"),
        lambda root: BackupAndRestore(f"{root}/file"),
        lambda root: BackupAndRestore(f"share://{root}/file/run"),
    ],
)
def test_an_unusable_path_is_found_before_training(saver, share, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder.keras").mkdir()
    began = LambdaCallback(on_train_begin=lambda logs: pytest.fail("Training began."))
    with pytest.raises((OSError, ValueError), match="Cannot write"):
        fit(small(kerasrl.A2C), Random, callbacks=[began, saver(tmp_path)])
