import re

import polars as pl

import poiformer

VOTE = "vote of the 15 nearest labelled stays"
NISHIDA = "Nishida-style Bayesian model (our reading)"
BOOSTED_TREES = "SafeGraph-style ranker, no polygons (our reading)"


def test_compare_adds_every_baseline_and_ablation(city):
    training = city.train.head(6000)
    model = poiformer.train(city.pois, training, effort=0.03, device="cpu")
    evaluation = poiformer.evaluate(model, city.test, compare=training)
    assert [result.method for result in evaluation.accuracy.results] == [
        "nearest POI",
        "nearest outline",
        "nearest outline within 15 m",
        "home rule",
        VOTE,
        NISHIDA,
        BOOSTED_TREES,
        "equation 6, true context",
        "equation 6, guessed context",
        "final, without the KDE",
        "final, without the transformer prior",
        "final, without personal history",
        "provisional",
        "final, later stays cut at the timeout",
        "final",
        "final, all later stays",
        "final, earlier stays confirmed",
    ]
    assert evaluation.top_1("nearest POI") < evaluation.top_1(NISHIDA) < evaluation.top_1()
    assert evaluation.top_1("nearest POI") < evaluation.top_1(BOOSTED_TREES) < evaluation.top_1()
    assert 0.2 < evaluation.top_1(VOTE) < evaluation.top_1()
    assert evaluation.top_1("final, without personal history") < evaluation.top_1()


def test_unlabelled_stays_have_coverage_but_no_accuracy(city, model):
    evaluation = poiformer.evaluate(model, city.unlabelled)
    assert evaluation.accuracy is None
    assert 0.75 < evaluation.coverage < 0.95
    assert 0 < evaluation.agreement_with_nearest < 1


def test_report_is_self_contained_and_escapes_catalogue_text(city, model, tmp_path):
    pois = city.pois.with_columns(name=pl.lit("<script>x</script>"), categories=pl.lit(["<img src=x>"]))
    poiformer.evaluate(poiformer.refresh(model, pois=pois), city.test, report=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<figure>") == 6
    assert "&lt;script&gt;" in page
    assert "&lt;img" in page
    assert not re.search(r"<script|<img|<link|https?:", page)
