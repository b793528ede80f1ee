import math
from dataclasses import replace

import pytest

from bench.experiment import judge
from bench.reporting.answer import answer
from bench.results import load_study

WORDS = {"+": "supported", "-": "contradicted", "?": "inconclusive"}


@pytest.fixture(scope="module")
def study(reported):
    return load_study(reported)


def with_verdicts(study, loss, gradient=None, workloads=judge.LEAST_WORKLOADS):
    """Each rule has a pair of signs, for ratio and speed-up, for each of H1, H2 and H3."""

    def under(signs):
        return {
            f"h{number}": {
                outcome: {"verdict": WORDS[sign], "statistic": 0.5, "p": 0.01, "workloads": workloads}
                for outcome, sign in zip(("ratio", "speedup"), pair, strict=True)
            }
            for number, pair in enumerate(signs.split(), 1)
        }

    rules = {"loss": under(loss), "gradient": under(gradient or loss)}
    return answer(replace(study, verdict=study.verdict | under(loss) | {"rules": rules}))


@pytest.mark.parametrize(
    ("signs", "opening"),
    [
        ("++ ++ --", "AdaGrad's advantage appears where"),
        ("?? ?? ++", "This study cannot tell"),
        ("?? ++ ??", "The paper's prediction holds in part: across workloads it is inconclusive; under a change"),
        ("-- ?? ++", "The evidence is against the paper's prediction: across workloads it is contradicted"),
        ("++ +- ??", "The evidence is mixed"),
    ],
)
def test_the_headline_follows_h1_and_h2(study, signs, opening):
    assert with_verdicts(study, signs)[0].startswith(opening)


def test_it_says_where_outcomes_disagree(study):
    headline, h1, h2, *_ = with_verdicts(study, "?? +- ??")
    assert "supported for the ‖∇F‖₁ ratio but contradicted for the speed-up" in headline
    assert ("disagree" in h1, "disagree" in h2) == (False, True)


def test_it_says_where_rules_disagree(study):
    assert "agree on every verdict" in with_verdicts(study, "?? ++ ??")[4]
    assert with_verdicts(study, "?? ++ ??", "-- ++ ??")[4].endswith("Under the gradient rule, H1 is contradicted.")


def test_an_outcome_that_was_not_measured_has_no_say(study):
    conditions = study.conditions.assign(ratio=math.nan, ratio_low=math.nan, ratio_high=math.nan)
    found = with_verdicts(replace(study, conditions=conditions), "?+ ?+ ?+")
    assert found[0].startswith("AdaGrad's advantage appears where")
    assert any("speed-up alone" in text for text in found)
    assert not any("inconclusive" in text or "‖∇F‖₁ ratio" in text for text in found)


def test_it_asks_for_as_many_workloads_as_the_judge(study):
    headline = with_verdicts(study, "?? ?? ??", workloads=judge.LEAST_WORKLOADS - 1)[0]
    assert f"takes {judge.LEAST_WORKLOADS} judged workloads" in headline


@pytest.mark.parametrize(
    ("low", "lost", "ending"),
    [
        (1.6, 0, "to a given loss."),
        (1.4, 0, "not clearly ahead of b."),
        (1.4, 2, "with 0 conditions lost outright to 2 for b."),
    ],
)
def test_a_lead_is_claimed_only_as_far_as_the_figures_go(study, low, lost, ending):
    figures = {"speedup_gradients_low": [low, 1, 1], "speedup_gradients_high": [3, 1.5, 1], "lost": [0, lost, lost]}
    ranking = study.ranking.query("rule == 'loss'").assign(optimizer=list("abc"), **figures)
    (found,) = (text for text in answer(replace(study, ranking=ranking)) if text.startswith("a ranks first"))
    assert found.endswith(ending)


def test_it_counts_the_clear_winners_that_were_predicted(study):
    table = study.conditions.query("rule == 'loss' and challenger != 'norm'").assign(predicted=[2, 0.5, 0.5, 2])
    table = table.assign(ratio_low=[1.1, 2, 0.5, 0.5], ratio_high=[2, 3, 0.9, 2], speedup_low=0.5, speedup_high=2)
    assert answer(replace(study, conditions=table))[1].endswith("winner in 2 of 3 conditions for the ‖∇F‖₁ ratio.")


def test_it_counts_the_conditions_whose_interval_excludes_1(study):
    table = study.conditions.query("rule == 'loss' and challenger == 'norm'")
    table = table.assign(speedup_low=[1.1, 2, 0.9, 0.5], speedup_high=[2, 3, 1.2, 0.9], ratio_low=0.5, ratio_high=2)
    (found,) = (text for text in answer(replace(study, conditions=table)) if ", norm has" in text)
    assert "(clearly ahead in 2, behind in 1) and a mean ‖∇F‖₁ ratio" in found
    assert found.endswith("(clearly ahead in 0, behind in 0).")
