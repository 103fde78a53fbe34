import pytest

from lazyllm_tools.evaluation.metrics import METRICS
from lazyllm_tools.evaluation.summary import paired_interval

CLASSES = ["City", "Other location", "location", "Date"]


@pytest.mark.parametrize(
    ("metric", "output", "answer", "score"),
    [
        ("qa_f1", "The Eiffel Tower, in Paris!", "eiffel tower", 2 / 3),
        ("qa_f1", "tower tower", "tower", 2 / 3),
        ("qa_f1", "", "the", 0),
        ("qa_f1", "北京市。", "北京", 0.8),
        ("answer_recall", "It was Gomez.", "Máximo Gomez", 0.5),
        ("answer_recall", "anything", "The", 0),
        ("rouge_l", "police kill the gunman", "Police killed the gunman.", 0.75),
        ("rouge_l", "the gunman kill police", "police killed the gunman", 0.5),
        ("rouge_l", "", "text", 0),
        ("contains", " 62ca0115.\nThe", "62ca0115", 1),
        ("contains", " 62ca011", "62ca0115", 0),
        ("first_line", " age_limit \r\nMessage:", "age_limit", 1),
        ("first_line", " age_limits\nage_limit", "age_limit", 0),
        ("classification", "Other location", "Other location", 1),
        ("classification", "City or Date", "City", 0.5),
        ("classification", "Date", "City", 0),
        ("retrieval", "Paragraph 7, or 17", "Paragraph 7", 0.5),
        ("count", "There are 12.", "12", 1),
        ("count", "twelve", "12", 0),
        ("code_sim", "\n```\n# sum\nx = a + b\ny = 1", "x = a - b", 0.89),
    ],
)
def test_scores(metric, output, answer, score):
    assert METRICS[metric](output, answer, CLASSES) == pytest.approx(score)


def test_the_interval_is_near_the_textbook_one():
    differences = [100] * 30 + [-100] * 10 + [0] * 160  # A mean of 10, with a standard error of 3.08.
    assert paired_interval(differences) == pytest.approx((3.96, 16.04), abs=0.6)
    assert paired_interval([5]) is None


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("variant", ["Cafe\u0301 12", "Café\u00a012", "Café 12 ", "Café\u202f12\r\n", "Ca\u00adfé 12"])
def test_a_difference_that_nobody_can_see_costs_nothing(metric, variant):
    assert METRICS[metric](variant, "Café 12", ["Café 12"]) == METRICS[metric]("Café 12", variant, [variant]) == 1
