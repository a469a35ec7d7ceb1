"""Tests of grading stated values and final queries in the `sql` environment."""

from support.scripted_episodes import assert_rewards, needs_sandbox

pytestmark = needs_sandbox


def test_stated_values_are_compared_ignoring_formatting():
    rivers = ["Nile", "Po"]
    pairs = [["Nile", 6650], ["Po", 652]]
    cases = [
        (12, "Answer: `12`", 1),
        (12, "**Answer:**\n12\n\nI ran 2 queries.", 1),
        (12, "Answer: 12 or 13", 0),
        (12, "Answer: 12, 13", 0),
        (12, "Answer: -12", 0),
        (6650.5, "Answer: $6,650.50.", 1),
        (0.0000002, "Answer: 0.0000003", 0),
        ([100, 200], "Answer: 100,200", 1),
        (rivers, "Answer: Po and Nile", 1),
        (rivers, "Answer: ['Po', 'Nile']", 1),
        (rivers, "Answer:\n- Po\n- Nile", 1),
        (rivers, r"\boxed{\text{Po, Nile}}", 1),
        (rivers, "Answer: Po", 0),
        (rivers, "Answer: Po, Po, Nile", 0),
        (["Lee, Ann", "Bo"], "Answer: Bo, Lee, Ann", 1),
        ("Trinidad and Tobago", "Answer: Trinidad", 0),
        (pairs, "Answer: (Po, 652), (Nile, 6,650)", 1),
        (pairs, "Answer: Po, 6650, Nile, 652", 0),
        ([["Po", None]], "Answer: Po, NULL", 1),
    ]
    assert_rewards("sql", [({"setup": ";", "answer": answer}, text, reward) for answer, text, reward in cases])


def test_final_query_is_executed_when_no_value_is_stated():
    cases = [
        ("Answer: use this query\n```sql\nSELECT 12\n```", 1),
        ("```sql\n-- Answer: a constant\nSELECT 12\n```", 1),
        ("```sql SELECT 12```", 1),
        ("Answer: 13\n```sql\nSELECT 12\n```", 0),
    ]
    assert_rewards("sql", [({"setup": ";", "answer": 12}, text, reward) for text, reward in cases])
