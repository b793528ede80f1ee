import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from bench.builtin.data.cache import Entry, cached
from bench.builtin.data.source import Source
from PIL import Image


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "a.txt").write_text("abcab" * 200)
    return tmp_path / "a.txt"


def test_an_edit_that_keeps_size_and_time_is_seen(load, corpus):
    before, stat = load("text", path=corpus), corpus.stat()
    corpus.write_text("abcba" * 200)
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = load("text", path=corpus)
    assert after.train[0][0, :5].tolist() == [0, 1, 2, 1, 0]
    assert after.fingerprint != before.fingerprint


def test_moving_an_image_to_another_class_is_seen(load, tmp_path):
    for k in range(10):
        (tmp_path / "ab"[k // 5]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), k).save(tmp_path / "ab"[k // 5] / f"{k}.png")
    load("images", path=tmp_path)
    (tmp_path / "a/4.png").rename(tmp_path / "b/4.png")
    data = load("images", path=tmp_path)
    assert data.train[1].sum() + data.test[1].sum() == 6


def test_a_file_that_changes_while_it_is_read_is_not_stored(corpus, cache):
    def decode():
        corpus.write_text("other")
        return Entry({"x": torch.ones(1)})

    with pytest.raises(OSError, match="changed while"):
        Source("corpus", [], decode, {"a": corpus}).prepared({}, lambda entry: entry)
    assert not list(cache.rglob("*.safetensors"))


def test_the_fingerprint_follows_the_tensors_and_not_their_place(load, corpus, tmp_path, monkeypatch):
    here = load("text", path=corpus).fingerprint
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "other cache"))
    assert load("text", path=shutil.copy(corpus, tmp_path / "b.md"), seed=5).fingerprint == here
    changes = [{"subset": 5}, {"test_subset": 1}, {"context": 8}, {"validation": 0.1}, {"vocab_size": 2}]
    assert len({here, *(load("text", path=corpus, **keys).fingerprint for keys in changes)}) == 6


def test_neither_damage_nor_a_callers_writes_reach_the_next_load(load, corpus, cache):
    expected = load("text", path=corpus).train[0].clone()
    load("text", path=corpus).train[0].zero_()
    assert torch.equal(load("text", path=corpus).train[0], expected)
    for file in cache.rglob("*.safetensors"):
        os.truncate(file, file.stat().st_size // 2)
    assert torch.equal(load("text", path=corpus).train[0], expected)


def test_an_unwritable_cache_names_the_way_out(refusal, corpus, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(corpus))
    assert "set BENCH_CACHE to another folder" in refusal("pydoc")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_of_many_jobs_that_start_at_once_one_builds(tmp_path):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(16)

    def build():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(0.2)
        return Entry({"x": torch.arange(100)})

    def job():
        barrier.wait()
        assert cached(["shared"], build).tensors["x"].tolist() == list(range(100))

    jobs = [context.Process(target=job) for _ in range(16)]
    for process in jobs:
        process.start()
    for process in jobs:
        process.join()
    assert [process.exitcode for process in jobs] == [0] * 16
    assert len(list(tmp_path.iterdir())) == 1


def test_a_hit_imports_no_heavy_library(load, defaults, corpus, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,0\nb,1\n" * 5)
    script = ["import sys", "from bench.builtin.data import digits, images, sentences, text, vision"]
    for name, keys in [
        ("digits", {}),
        ("text", {"path": str(corpus)}),
        ("table", {"path": f"{tmp_path}/a.csv"}),
    ]:
        load(name, **keys)
        keys = defaults(name) | keys
        script.append(f"{keys.pop('_target_').removeprefix('bench.builtin.data.')}(**{keys})")
    script.append("print({'datasets', 'torchvision', 'sklearn', 'pyarrow', 'pandas', 'PIL'} & set(sys.modules))")
    output = subprocess.check_output([sys.executable, "-c", "\n".join(script)], cwd=Path(__file__).parents[2])
    assert output.strip() == b"set()"
