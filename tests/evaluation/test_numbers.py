"""A final number is right only if all of it is understood, and equal."""

import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ltune.scores.numbers import final_number
from ltune.scores.tasks import NumberTask, choose_task


def is_right(answer, reference, is_cut=False):
    return NumberTask().score(answer, reference, is_cut)["final_number"]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("So 9 * 2 = 18.\n#### 18", "18"),
        ("#### 1,234 dollars in 2 days", "1234"),
        ("It costs $1,250.50.", "1250.5"),
        ("From $5 to -$8", "-8"),
        ("Es kostet 1.250,50 €.", "1250.5"),
        ("Il y en a 12\N{NARROW NO-BREAK SPACE}500.", "12500"),
        ("0,125", "0.125"),
        ("It fell to \N{MINUS SIGN}4.", "-4"),
        ("答案是-5。", "-5"),
        ("الجواب ٤٢", "42"),
        ("About .5", "0.5"),
        ("**3/4**", "3/4"),
        ("So 2.5e-3", "0.0025"),
        ("That is 25%.", "25"),
        *((text, "3") for text in ("x -> 3", "x => 3", "<b>3</b>", "So:\n> 3", "<<1+2=3>>3", "As 1 < 2, it is 3")),
        ("She earns $18/hour.", "18"),
    ],
)
def test_a_number_is_read_whole(text, number):
    assert final_number(text).value == Fraction(number)


@pytest.mark.parametrize(
    "text",
    [
        *("None", "It is 7. ####", "It is 16-3", "16 - 3", "Take 1,2,3", "They are 1, 2, 3.", "At 3:45", "2024-01-05"),
        *("v1.2.3", "2^3", "2**3", "2 x 3", "(1+2)/3", "sqrt(3)", "√3", "x + 3", "2 1/2", "3½", "10²", "3k", "H3"),
        *("3 million", "3万", "3/0", "1e99999", "9" * 5000, "#### 3 + 4", "\\boxed{3", "First 3, then 3x"),
        *("x = - 3", "minus 3", "x < 3", "x > 3", "x>3", ">3", "x >= -3", "≤ $3", "x != 3"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_not_understood_is_no_number(text):
    assert final_number(text) is None


@pytest.mark.parametrize(
    ("answer", "reference", "right"),
    [
        ("3,50", "7,50", False),
        ("3/4", "4", False),
        ("\N{MINUS SIGN}5", "5", False),
        ("0.0000001", "0.0000002", False),
        ("It is 3.5", "3,50", True),
        ("So 0.75.", "3/4", True),
        ("So $\\boxed{\\frac{3}{4}}$, by step 2.", "#### 0.75", True),
        ("\\boxed{\\frac{3}{4}}", "4", False),
        ("It is $2\\sqrt{2}$.", "\\boxed{\\sqrt{8}}", True),
        ("It is \\(9 \\times 2 = 18\\).", "18", True),
        ("It is \\frac{1}{2}", "2", False),
        ("\\boxed{1,234}", "1234", True),
        ("\\boxed{6.6 \\times 10^{-34}}", "\\boxed{1.2 \\times 10^{-34}}", False),
        ("\\boxed{x+1}", "\\boxed{1+x}", True),
        ("5, or \\boxed{\\frac{}{}}", "5", False),
        ("\\boxed{on}", "\\boxed{no}", False),
        ("\\boxed{5 \\text{ million}}", "5", False),
        ("Totals:\n- 5", "5", True),
        ("At 2:45", "At 3:45", False),
        ("At 3:45", "At 3:45", True),
    ],
)
def test_answers_against_references(answer, reference, right):
    assert is_right(answer, reference) is right


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *(("5 kg", "5 km"), ("It is 5 kilograms.", "#### 5 km"), ("5 m", "5 ms"), ("5 hours", "5 min")),
        *(("€5", "$5"), ("5 cents", "$5"), ("5%", "5 €"), ("-$5", "-5 kg"), ("5 °C", "5 degrees Fahrenheit")),
        *(("5 m/s", "5 m/h"), ("5 mph", "5 km/h"), ("$5 per day", "$5/hour"), ("5 meters", "5 square meters")),
        *(
            ("\\boxed{5 \\text{ kg}}", "\\boxed{5\\,\\mathrm{km}}"),
            ("\\boxed{5} kg", "5 km"),
            ("\\boxed{5 kg}", "5 km"),
        ),
        *(("$5 \\text{ kg}$", "5 km"), ("$\\boxed{5}$ kg", "5 km"), ("**5** kg", "5 km")),
    ],
)
def test_the_same_number_in_another_unit_is_wrong(answer, reference):
    assert not is_right(answer, reference)
    assert not is_right(reference, answer)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        *(("5", "5 km"), ("It is 5 in total.", "5 km"), ("5 apples", "5 km"), ("5. Miles agrees.", "5 km")),
        *(("5 Kilometres", "5 km"), ("5 lbs", "5 pounds"), ("£5", "5 pounds"), ("5 dollars", "$5"), ("5", "5%")),
        *(("5 per cent", "5%"), ("5 degrees", "5 °C"), ("5 miles per hour", "5 mph"), ("$5 per hour", "$5")),
        *(("#### 5 m²", "5 square meters"), ("So $5$", "5 km"), ("$x = 5$ km", "5 km"), ("For $3 it is 5", "5 kg")),
        *(("\\boxed{5 \\text{ km}}", "5 kilometers"), ("\\boxed{5}", "5 km"), ("$\\boxed{5}$", "5 km")),
        *(("\\boxed{5 \\text{ cm}^2}", "5 sq cm"), ("$5 km$", "5 km"), ("\\(\\boxed{5}\\) km", "5 km")),
    ],
)
def test_a_unit_may_be_left_out_or_spelled_otherwise(answer, reference):
    assert is_right(answer, reference)
    assert is_right(reference, answer)


def test_a_variable_is_no_unit():
    assert not any(final_number(f"\\boxed{{{formula}}}").unit.name for formula in ("2m", "2 m + 3 g", "2mg"))


def test_an_answer_that_was_cut_needs_a_marked_number_that_has_ended():
    assert is_right("#### 18\nNext, she", "18", is_cut=True)
    assert not any(is_right(answer, "18", is_cut=True) for answer in ("She has 18 and", "#### 18", "#### 18,"))


@given(st.integers(-(10**9), 10**9), st.integers(-(10**9), 10**9), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_are_right_only_if_they_are_equal(cents, other, separators):
    def spelled(amount):
        return f"{amount / 100:,.2f}".translate(str.maketrans(",.", separators))

    assert is_right(f"It is {spelled(cents)}.", f"#### {cents / 100:.2f}")
    assert is_right(f"It is {spelled(other)}.", spelled(cents)) == (cents == other)


def test_every_reference_of_gsm8k_is_understood(public_data):
    references = [json.loads(line)["answer"] for line in (public_data / "gsm8k_test.jsonl").read_text().splitlines()]
    assert type(choose_task(references)) is NumberTask
    for text in references:
        assert final_number(text).value == int(text.rpartition("#### ")[2].replace(",", ""))


def test_per_mille_is_not_percent():
    assert not NumberTask().score("5‰", "5%")["final_number"]
