"""Nobody's words are lost, and nothing is saved twice."""

import pytest
from django.contrib.sessions.models import Session
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from frontend import sending
from kb.models.evidence import Evidence, EvidenceFile
from kb.models.incident import Incident, TimelineEntry
from kb.models.notification import Channel
from tests.frontend.reading import Document, submit, text_of
from tests.kb.helpers import listed, ok, url
from trainkeep_site.accounts.models import SentForm, Token
from trainkeep_site.accounts.users import create_user

PASSWORD = "correct horse battery"
OURS = {"Origin": "http://testserver"}


@pytest.fixture
def page(log_incident):
    return f"/incidents/{log_incident(root_cause='First thoughts')['id']}/"


@pytest.fixture
def browser(db):
    create_user(username="ada", role="admin", password=PASSWORD, actor="test")
    client = Client(enforce_csrf_checks=True)
    sign_in(client, "/sign-in/")
    return client


def sign_in(client, address):
    return submit(client, address, "username", username="ada", password=PASSWORD)


def form_of(client, address, field, /, **typed):
    return Document(client.get(address)).form(field) | typed


def comments():
    return list(TimelineEntry.objects.filter(kind="comment").values_list("text", flat=True))


def test_a_form_that_is_sent_twice_is_saved_once(browser, page):
    form = form_of(browser, page, "text", text="Reseated it")
    answers = [browser.post(f"{page}comment/", form) for _ in range(2)]
    assert [answer.url for answer in answers] == [f"{page}#timeline"] * 2
    assert comments() == ["Reseated it"]

    # To say it again from a new page, or something else from the old one, is no repeat.
    submit(browser, page, "text", text="Reseated it")
    browser.post(f"{page}comment/", form | {"text": "It held"})
    assert comments() == ["Reseated it", "Reseated it", "It held"]


def test_an_attachment_is_told_from_another_by_its_content(browser, page):
    form = form_of(browser, f"{page}evidence/", "url")
    for content in (b"one", b"one", b"two"):
        browser.post(f"{page}evidence/", form | {"file": SimpleUploadedFile("a.txt", content)})
    assert sorted(bytes(one.content) for one in EvidenceFile.objects.all()) == [b"one", b"two"]


@pytest.mark.parametrize(
    ("address", "typed", "model", "secret"),
    [
        ("/settings/tokens/", {}, Token, "TRAINKEEP_TOKEN=tk_"),
        (
            "/settings/notifications/",
            {"kind": "webhook", "target": "http://127.0.0.1/"},
            Channel,
            "whsec_",
        ),
    ],
)
def test_reloading_a_page_with_a_secret_makes_no_other(browser, address, typed, model, secret):
    form = form_of(browser, address, "name", name="cluster", **typed)
    first, again = (browser.post(address, form, follow=True).text for _ in range(2))
    assert secret in first and secret not in again and "already saved" in again
    assert model.objects.count() == 1


def test_a_refused_form_can_be_sent_again(browser, page):
    form = form_of(browser, page, "text")
    assert [browser.post(f"{page}comment/", form).status_code for _ in range(2)] == [400, 400]


def test_a_repeat_waits_for_the_first_and_never_saves(browser, page, monkeypatch):
    form = form_of(browser, page, "text", text="Once")
    browser.post(f"{page}comment/", form)
    SentForm.objects.update(led_to="")
    monkeypatch.setattr(sending.time, "sleep", lambda _: SentForm.objects.update(led_to="/"))
    assert browser.post(f"{page}comment/", form).url == "/"

    SentForm.objects.update(led_to="")
    monkeypatch.setattr(sending, "PATIENCE_SECONDS", -1)
    assert browser.post(f"{page}comment/", form).status_code == 409
    assert comments() == ["Once"]


@pytest.mark.parametrize("signed_in_elsewhere", [False, True])
def test_what_was_typed_outlives_the_session(browser, page, signed_in_elsewhere):
    form = form_of(browser, f"{page}edit/", "root_cause", root_cause="A bent riser\r\nin slot 3")
    Session.objects.all().delete()
    if signed_in_elsewhere:
        sign_in(browser, "/sign-in/")
    answer = browser.post(f"{page}edit/", form, headers=OURS)
    shown = browser.get(answer.url) if signed_in_elsewhere else sign_in(browser, answer.url)

    assert "not saved yet" in text_of(shown)
    assert Incident.objects.get().root_cause == "First thoughts"
    browser.post(f"{page}edit/", Document(shown).form("root_cause"))
    assert Incident.objects.get().root_cause == "A bent riser\nin slot 3"


def test_a_button_pressed_after_the_session_leads_back_to_its_page(browser, page):
    form = form_of(browser, page, "field")
    Session.objects.all().delete()
    for action, back in [(f"{page}stamp/", page), ("/sign-out/", page)]:
        assert browser.post(action, form).url == f"/sign-in/?next={back}"


def test_no_password_and_no_other_sites_form_is_kept(browser, page):
    foreign = {"Origin": "http://other.invalid"}
    assert browser.post(f"{page}comment/", {"text": "Hi"}, headers=foreign).status_code == 403
    assert "unsent" not in browser.session
    form = form_of(browser, "/settings/users/", "username", username="bo", password="hunter2-2")
    Session.objects.all().delete()
    browser.post("/settings/users/", form)
    assert browser.session["unsent"]["fields"] == {"username": ["bo"], "role": ["oncall"]}


@pytest.mark.parametrize("keep", ["both", "theirs", "mine"])
def test_an_edit_conflict_offers_theirs_mine_or_both(browser, api, page, keep):
    theirs = "The riser. " * 300 + "The end."
    form = form_of(browser, f"{page}edit/", "root_cause", root_cause="The cable.")
    ok(api.patch(f"/api/v1{page}", {"root_cause": theirs}))
    conflict = Document(browser.post(f"{page}edit/", form))
    assert theirs in conflict.text

    browser.post(f"{page}edit/", conflict.form("root_cause") | {"keep-root_cause": keep})
    kept = {"both": f"{theirs}\n\nThe cable.", "theirs": theirs, "mine": "The cable."}
    assert Incident.objects.get().root_cause == kept[keep]
    if keep == "mine":
        assert f"<del>{theirs}</del>" in browser.get(page).text


def test_an_author_removes_a_comment_on_the_record(api_as, api, log_incident):
    first, second = log_incident("One"), log_incident("Two")
    author, said = api_as("trainer"), {"id": first["id"], "text": "wrong quokka"}
    ok(author.post(url(second, "comments"), said), 201)
    ok(api.post(url(second, "merge"), {"into": first["id"]}))
    copy = TimelineEntry.objects.get(incident=first["id"], kind="comment")

    ok(api_as("oncall").delete(url(first, f"comments/{copy.id}")), 403)
    for _ in range(2):
        assert author.delete(url(first, f"comments/{copy.id}")).status_code == 204
    ok(author.post(url(second, "comments"), said), 200)

    assert not TimelineEntry.objects.filter(text__contains="quokka")
    assert listed(api, q="quokka", status="all") == []
    assert (
        TimelineEntry.objects.get(text__startswith="Removed trainer's comment").actor == "trainer"
    )


def test_an_author_removes_an_attachment_on_the_record(signed_in, api, page):
    author, other = signed_in("oncall", "ada"), signed_in("oncall", "bo")
    submit(author, f"{page}evidence/", "url", file=SimpleUploadedFile("a.txt", b"quokka"))
    evidence = Evidence.objects.get()
    remove = f"/incidents/evidence/{evidence.id}/remove/"
    assert remove in author.get(page).text and remove not in other.get(page).text
    assert other.post(remove).status_code == 403

    shown = text_of(author.post(remove, {"back": page}, follow=True))
    assert f"Removed the file “a.txt” ({evidence.digest}), which ada added" in shown
    assert not EvidenceFile.objects.exists() and listed(api, q="quokka") == []


def test_a_removed_link_leaves_no_address_behind(api, log_incident):
    incident = log_incident()
    link = ok(api.post(url(incident, "evidence"), {"url": "http://graphs.invalid/quokka"}), 201)
    assert api.delete(url(incident, f"evidence/{link['id']}")).status_code == 204
    timeline = api.get(url(incident, "timeline")).text
    assert link["digest"] in timeline and "quokka" not in timeline


def test_the_page_acknowledges_and_hands_over(signed_in, page):
    ada, bo = signed_in("oncall", "ada"), signed_in("oncall", "bo")
    assert "Owned by ada" in text_of(ada.post(f"{page}acknowledge/", {"back": page}, follow=True))
    assert "ada already ack" in text_of(bo.post(f"{page}acknowledge/", {"back": page}, follow=True))
    assert "Owned by bo" in text_of(submit(ada, f"{page}owner/", "owner", owner="bo"))


def test_today_to_today_finds_today(web, page):
    assert page in web.get("/incidents/", {"since": "today", "until": "today"}).text
    assert page not in web.get("/incidents/", {"until": "yesterday"}).text


def test_a_signature_is_made_from_any_line(web, log_incident):
    for _ in range(2):
        log_incident(log="pump 3 hums\nthe door is ajar\n")
    log = Evidence.objects.first()
    offer = f"/settings/signatures/new/{log.id}/"
    assert f'href="{offer}?line=1"' in web.get(f"/incidents/evidence/{log.id}/").text
    assert form_of(web, f"{offer}?line=1", "pattern")["pattern"] == r"pump \d+ hums"
    assert form_of(web, offer, "pattern")["pattern"] == "the door is ajar"
    assert web.get(f"{offer}?line=3").status_code == 404
    assert "2 incidents" in text_of(web.get("/settings/signatures/"))
