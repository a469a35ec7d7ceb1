"""Tests of the `math` environment on answers in prose, in plain-text notation and in boxes."""

import pytest
from support.grader_cases import (
    assert_only_listed_differences,
    generate_math_cases,
    grade_with_math_verify,
    read_listed_differences,
    score_requests,
)
from support.scripted_episodes import play_episode, play_episodes

from rollforge import InputError

# A completion, the expected answers that it matches, and those that it must not match.
UNBOXED_CASES = [
    (r"So $\frac{5}{12}$ of the tank is empty.", [r"\frac{5}{12}"], ["12", "5"]),
    (r"So \frac{5}{12} of the tank is empty.", ["5/12"], ["12"]),
    (r"The side is \( 3\sqrt{7} \) cm.", [r"\sqrt{63}"], ["7", "3"]),
    ("We get\n\\[\nx = \\frac{2}{9}\n\\]", [r"\frac{2}{9}"], ["9"]),
    (r"So 14 is the value of $x_1$.", ["14"], ["1"]),
    (r"<answer>\frac{3}{11}</answer> I checked 2 times.", [r"\frac{3}{11}"], ["11", "2"]),
    ("<answer> 42 </answer>", ["42"], []),
    ("The answer is 6 sqrt(3)", [r"6\sqrt{3}"], ["6", "3"]),
    ("The answer is 6*sqrt(3)/5.", [r"\frac{6\sqrt{3}}{5}"], ["6"]),
    ("The answer is 2√5.", [r"2\sqrt{5}"], ["2"]),
    ("The answer is 9 pi", [r"9\pi"], ["9"]),
    ("The area is 9π cm².", [r"9\pi"], ["9", "2"]),
    ("The area is 36 m^2.", ["36"], ["2"]),
    ("The area is 36 cm^2.", ["36"], ["2"]),
    ("It falls at 9.8 m/s^2.", ["9.8"], ["2"]),
    ("The answer is 2^12.", ["4096"], ["2", "12"]),
    ("That is 2**12 ways.", ["4096"], ["12"]),
    ("There are 10³ of them.", ["1000"], ["10"]),
    ("The answer is 5 squared.", ["25"], ["5"]),
    ("The answer is 7 million.", ["7000000"], ["7"]),
    ("About 2.5 x 10^8 cells.", ["250000000"], ["8"]),
    ("The answer is 4e-3.", ["0.004"], ["4"]),
    ("The answer is 2 3/4 cups.", ["2.75"], ["2", "3/4"]),
    ("She needs 2½ cups.", ["2.5"], ["2"]),
    ("The balance is \N{MINUS SIGN}12 dollars.", ["-12"], ["12"]),
    ("The balance is \N{EN DASH}12 dollars.", ["-12"], ["12"]),
    ("The balance is -$12.", ["-12"], ["12"]),
    ("The answer is negative 12.", ["-12"], ["12"]),
    ("Totals:\n- 12 pens", ["12"], ["-12"]),
    ("The answer is 3x + 2y - 7 = 0.", ["3x+2y-7=0"], ["3", "7", "0"]),
    ("The line is y = 4x + 1.", ["y=4x+1", "4x+1"], ["1"]),
    ("The answer is x^2 + 2xy + y^2", ["(x+y)^2"], ["2"]),
    ("The answer is x ≥ 4.", [r"x \ge 4"], ["4"]),
    ("The point is (3, -8).", ["(3,-8)"], ["-8", "8"]),
    (r"The answer is 25\,000 dollars", ["25000"], ["25"]),
    ("It costs 25 000 euros.", ["25000"], ["0"]),
    ("It costs 1{,}250 dollars.", ["1250"], ["250"]),
    ("The answer is 12.5%.", ["12.5", "0.125", r"12.5\%"], ["12"]),
    ("The answer is 7,5 km", ["7.5"], ["5", "7"]),
    ("The answer is 45°.", ["45", r"45^\circ"], []),
    ("The answer is 8!", ["8"], []),
    ("They meet at 3:45.", ["3:45"], ["45"]),
    ("Answer: He buys 4 packs of 5, so 20 in all.", ["20"], ["4", "5"]),
    ("Answer: 4 packs of 5 make 20 pens.", ["20"], ["4"]),
    ("Answer: After 3 weeks he has 20 pens.", ["20"], ["3"]),
    ("Answer: He earns $20 in 3 days.", ["20"], ["3"]),
    ("Answer: He has 20 pens, because each of 4 packs has 5.", ["20"], ["5"]),
    ("Answer: 20 pens (4 packs of 5)", ["20"], ["5"]),
    ("The answer is 4 packs of 5, so 20 in all.", ["20"], ["4"]),
    ("Answer: 20 pens total, 5 in each pack.", ["20"], ["5"]),
    ("Answer: He buys 4 packs.\nEach has 5 pens.\nSo he has 20 pens.", ["20"], ["4"]),
    ("To find the answer: multiply 4 and 5.\nThat gives 20.", ["20"], ["4"]),
    ("So 20 = n.", ["20"], []),
    ("He knows 20 digits of pi.", ["20"], []),
    ("The answer is 2 to the power of 5.", ["32"], ["2"]),
    (r"The answer is (-\infty, 2] \cup [5, 9).", [r"(-\infty,2]\cup[5,9)"], []),
    ("The answer is |-20|.", [], ["-20"]),
    ("The answer is less than 20.", [], ["20"]),
    ("The answer is 20, 5 per pack.", ["20"], ["5"]),
    ("The answer is 4 times 5.", ["20"], ["4"]),
    ("The answer is approximately 3.7, from 2 samples.", ["3.7"], ["2"]),
    (r"The answer is 2/3 ≈ 0.67", ["2/3", "0.67"], ["2"]),
    ("He has **20** pens in 4 packs.", ["20"], ["4"]),
    ("### Final Answer\n20 pens, in 4 packs", ["20"], ["4"]),
    ("4 * 5 = <<4*5=20>>20", ["20"], []),
    ("He pays $5 + $3 = $8.", ["8"], ["3"]),
    ("On day 3, 20 remain.", ["20"], ["3"]),
    ("It is 20, not 25.", ["20"], ["25"]),
    ("The answer is not 25. It is 20.", ["20"], ["25"]),
    ("He has 20. I hope the answer is correct.", ["20"], []),
    ("Maybe 20.\nAnswer: I do not know", [], ["20"]),
    ("The answer is 20 or 25.", ["20, 25"], ["20", "25"]),
    ("The answer is 20 pens or 25 pens.", [], ["20", "25"]),
    ("The answer is 120 minutes or 2 hours.", ["120"], ["2"]),
    ("The answer is 1/4 or 0.25.", ["0.25"], []),
    ("Answer: 1, 2, 3, 4", ["1,2,3,4"], ["1", "4"]),
    ("So x = 2 or x = -5.", ["-5, 2"], ["-5"]),
    ("The answer is Evelyn.", [r"\text{Evelyn}"], [r"\text{Carla}"]),
    ("The answer is a + b.", ["b+a"], ["a"]),
    ("The answer is 40.\nNo, the answer is 41.", ["41"], ["40"]),
    (r"It is \boxed{20", [], ["20"]),
    ("He gets $45 for 5 hours of work.", ["45"], ["5"]),
    ("The answer is 6 or fewer.", [r"x \le 6"], ["6"]),
    (r"The answer is $6 \text{ or more}$.", [r"x \ge 6"], ["6"]),
    ("The answer is $6 or more.", [], ["6"]),
    ("The answer is 6 to 8 weeks.", [], ["6", "8"]),
    ("The answer is 2.72 to 2 decimal places.", ["2.72"], ["2"]),
    ('{"answer": 14, "confidence": 0.8}', ["14"], ["0.8"]),
    ("Die Antwort ist 14 Euro für 2 Karten.", ["14"], ["2"]),
]
BOXED_CASES = [
    ("\\boxed{\N{MINUS SIGN}3}", ["-3"], ["3"]),
    (r"\boxed{2√5}", [r"\sqrt{20}"], ["2"]),
    (r"\boxed{20 dollars}", ["20"], []),
    (r"\boxed{\text{20 pens}}", ["20"], []),
    (r"\boxed{20 \text{ cm}^2}", ["20"], []),
    (r"\boxed{\text{He buys } 20 \text{ pens}}", ["20"], []),
    (r"\boxed{\text{not } 20}", [], ["20"]),
    (r"\boxed{5\ \mathrm{m\,s^{-1}}}", ["5"], []),
    (r"\boxed{a + b = 20}", ["20"], []),
    (r"\boxed{**20**}", ["20"], []),
    (r"\boxed{7 \text{ million}}", ["7000000"], ["7"]),
    (r"\boxed{4t}", ["4t"], ["4"]),
    (r"\boxed{4}", [], ["4t"]),
    (r"\boxed{x^2 + c}", ["c + x^2"], ["x^2"]),
    (r"\boxed{5 \text{ cm or } 6 \text{ cm}}", [], ["5", "6"]),
    (r"\boxed{2 \text{ hours } 30 \text{ minutes}}", [], ["2"]),
    (r"$\boxed{2}$ and $\boxed{7}$", ["2, 7"], ["7"]),
    (r"\boxed{20}, as it should be in \boxed{}.", ["20"], []),
    (r"\boxed{3.5}", ["3,5"], []),
    (r"\boxed{5 \approx 9}", [], ["5"]),
    (r"\boxed{6 \text{ or more}}", ["6 or more", r"x \ge 6"], ["6"]),
    (r"\boxed{6\text{ or fewer days}}", [], ["6"]),
    (r"\boxed{n = 6 \text{ days or more}}", [], ["6"]),
    (r"\boxed{6 \text{ and a half hours}}", ["6.5"], ["6"]),
    (r"\boxed{6 \text{ squared}}", ["36"], ["6"]),
    (r"Either \boxed{6}, or maybe \boxed{8}", [], ["6", "8"]),
    (r"\boxed{7}", ["7 m", r"7\text{ m}", "7cm"], ["7m", "7s", "7h"]),
    (r"\boxed{7m}", ["7m", "7 m", "7"], ["7s"]),
    (r"\boxed{7 \text{ m}}", ["7m", "7"], []),
    (r"\boxed{7h \text{ dollars}}", ["7h"], []),
    (r"\boxed{5 + 7g}", ["7g + 5"], ["7g"]),
    (r"\boxed{\frac{1}{2}h}", [r"\frac{h}{2}", r"\frac{1}{2}h"], []),
    (r"\boxed{31_5}", ["31_{5}"], ["31_6"]),
    (r"\boxed{7:15 \text{ a.m.}}", [r"7:15\text{ AM}"], [r"7:15 \text{ p.m.}"]),
    (r"\boxed{4i + 1}", ["1+4i"], []),
    (r"\boxed{6 < x < 8}", ["(6, 8)"], ["6, 8"]),
    (r"\boxed{x > 6}", [r"(6, \infty)"], [r"[6, \infty)", "6"]),
]


@pytest.mark.parametrize("table", [UNBOXED_CASES, BOXED_CASES], ids=["unboxed", "boxed"])
def test_completion_matches_only_equivalent_answers(table):
    cases = [
        (completion, expected_answer, int(expected_answer in matching_answers))
        for completion, matching_answers, other_answers in table
        for expected_answer in matching_answers + other_answers
    ]
    episodes = play_episodes("math", [({"answer": answer}, completion) for completion, answer, _ in cases])
    mismatches = [
        (*case, episode.answer, episode.error)
        for case, episode in zip(cases, episodes, strict=True)
        if episode.reward != case[2]
    ]
    assert mismatches == []


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"style": "rule", "value": "12"}, "should be text or a number"),
        ('{"style": "rule", "value": "12"}', "should be text or a number"),
        ("{'value': 12}", "should be text or a number"),
        ([{"value": 12}], "should be text or a number"),
        (["12", "twelve"], "could mean alternatives"),
        ("Half of 24 is 12, so she keeps 12 of them.", "is prose"),
        ("Half of 24 is 12.\n####", "is empty"),
    ],
)
def test_ungradable_expected_answer_is_rejected(answer, message):
    with pytest.raises(InputError, match=message):
        play_episode("math", {"answer": answer}, r"\boxed{12}")


def test_single_item_list_is_accepted_as_expected_answer():
    episodes = play_episodes(
        "math", [({"answer": answer}, r"\boxed{12}") for answer in (["12"], '["12"]', [12], ["13"])]
    )
    assert [episode.reward for episode in episodes] == [1, 1, 1, 0]


def test_scale_word_from_question_is_optional():
    question = "A town has 9 million and spends 5 million. How many millions are left?"
    cases = [({"prompt": question, "answer": answer}, r"\boxed{4 \text{ million}}") for answer in (4, 4_000_000, 4000)]
    assert [episode.reward for episode in play_episodes("math", cases)] == [1, 1, 0]


def test_values_restated_from_question_are_not_extracted():
    cases = [
        ("Tea is $4. What do three cups cost?", "He pays $12 for 3 cups.", "12"),
        ("Tea is $4. What do 3 cups cost?", "Answer: He pays $12 for 3 cups.", "12"),
        ("He has 10 cups, breaks 1, and sells the rest at $2. Income?", "He sells 9 cups for 18 dollars.", "18"),
        ("He reads 15 pages a day. How long do 2 books of 45 take?", "He reads 90 pages in 6 days.", "6"),
        ("He reads 15 pages a day. How many days do 90 take?", "Answer: He reads 90 pages in 6 days.", "6"),
        ("He reads 15 pages a day. How many in a week?", "He reads 105 pages in 7 days.", "105"),
        ("Of 20 pens, he loses 5, then 10. How many are left?", "From 15, he is down to 5.", "5"),
    ]
    episodes = play_episodes("math", [({"prompt": prompt, "answer": answer}, text) for prompt, text, answer in cases])
    assert [episode.answer for episode in episodes] == [answer for _, _, answer in cases]


def test_math_rewards_differ_from_math_verify_only_as_documented(tmp_path):
    cases = generate_math_cases(160, seed=1)
    rewards = score_requests(tmp_path, "math", [case.request for case in cases])
    peer_rewards = map(grade_with_math_verify, cases)
    listed_differences = read_listed_differences("math", "math-verify")
    assert_only_listed_differences(cases, rewards, peer_rewards, listed_differences, expect_all=False)
