import pytest

from kb import incidents
from tests.frontend.reading import text_of
from trainkeep.hangs.verdict import name_culprits


def page_with(web, details):
    incident = incidents.create_incident(actor="t", title="Stuck", cause="hang", details=details)[0]
    response = web.get(f"/incidents/{incident.pk}/")
    assert response.status_code == 200
    return response


def test_the_page_shows_the_groups_and_keeps_their_text_as_text(web):
    waiting = [["torch/distributed/distributed_c10d.py", 9, "barrier"]]
    ranks = [{"rank": number, "stack": waiting} for number in range(3)]
    late = {"rank": 3, "stack": [["<b>train.py", 12, "load"]]}
    report = name_culprits([{"node": "gpu1", "ranks": ranks}, {"node": "gpu2", "ranks": [late]}])

    response = page_with(web, {"hang": report.to_dict(), "phase": "train"})

    text = text_of(response)
    for words in ("Rank 3 on gpu2 did not arrive", "Ranks 0-2", "<b>train.py:12", "phase train"):
        assert words in text
    assert "groups_left_out" not in text
    assert b"<b>train" not in response.content


@pytest.mark.parametrize(
    "hang",
    [
        None,
        "since noon",
        [1],
        {"groups": 3},
        {"groups": [None, 1, [], {}], "summary": {"a": 1}, "groups_left_out": "many"},
        {"groups": [{"count": "x", "ranks": [1], "stack": "abc", "at": 5}, {"stack": [[], None]}]},
        {"groups": [{"count": 10**400}], "groups_left_out": -1.5},
    ],
)
def test_no_shape_of_details_breaks_the_page(web, hang):
    page_with(web, {"hang": hang})
