"""What the probes add to a run, and what one measurement with the default probes takes."""

from collections.abc import Iterator
from pathlib import Path

from bench.results import load_run
from benchmarks.cases import Case, in_process, seconds_of, timed
from benchmarks.setting import WORKLOADS, Row, Setting, apart

LIGHT = {
    "MLP": "model=mlp data=fashion_mnist",
    "CNN": "model=cnn data=fashion_mnist",
    "GPT": "model=gpt data=shakespeare",
    "SST-2": "model=text_classifier data=sst2",
    "AG News": "model=text_classifier data=ag_news",
    "WikiText-2": "model=gpt data=wikitext2",
}
SHORTER = "steps=182 probes.count=1"  # two measurements, as many for each step as the default run's 11 in 1,000
DEFAULT = ("MLP", "CNN", "GPT", "GPT-10M")


def rows(setting: Setting) -> Iterator[Row]:
    cases: dict[str, Case] = {}
    for name, line in LIGHT.items():
        off, light = (in_process(setting, "train", f"{line} {SHORTER} probes={probes}") for probes in ("off", "light"))
        cases |= {f"probes=off, {name}": Case(off), f"probes=light, {name}": Case(light, f"probes=off, {name}")}
    yield from timed(setting, cases)
    for name in DEFAULT:
        if setting.wants(work := f"the default probes once, {name}, 256 examples"):
            yield apart(_once, setting, work, f"{WORKLOADS[name]} steps=0 data.subset=256 data.test_subset=256")


def _once(setting: Setting, name: str, line: str) -> Row:
    train = in_process(setting, "train", line)
    row: dict[str, float] = {}

    def work(out: Path) -> None:
        train(out)
        row.update(load_run(out).metrics.iloc[0])

    seconds = seconds_of(setting, work)
    spent = f"{row['curvature/products']:.0f} products for L on {row['curvature/examples']:.0f} examples"
    return Row(
        name,
        seconds,
        note=f"{spent}, gap {row['curvature/l1'] / row['curvature/l1_lower'] - 1:.1%}, {setting.peak():.1f} GB",
    )
