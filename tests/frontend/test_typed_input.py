"""Times as they are typed, and logs that are not UTF-8."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from kb.models.evidence import Evidence

LINE = "NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus. 显卡掉线"


def gbk_log():
    return SimpleUploadedFile("job.log", LINE.encode("gbk"))


@pytest.mark.parametrize(
    "text, valid, message",
    [
        ("2024-03-30 12:00 UTC", True, "Read as Sat 30 Mar 2024, 21:00:00 JST"),
        ("2024-03-30 10:00-11:00", False, "looks like a range"),
    ],
)
def test_a_time_is_read_back_in_the_viewers_zone(web, text, valid, message):
    web.cookies["trainkeep_zone"] = "Asia/Tokyo"
    answer = web.get("/time-preview/", {"text": text}).json()
    assert answer["valid"] is valid and message in answer["message"]


def test_the_incident_form_reads_files_in_the_named_encoding(web):
    fields = {"title": "Lost a GPU", "log_files": gbk_log(), "log_encoding": "gbk"}
    assert web.post("/incidents/new/", fields).status_code == 302
    assert Evidence.objects.get().text == LINE


def test_the_api_reads_an_upload_in_the_named_encoding(api):
    found = api.post("/api/v1/diagnose/?encoding=gbk", {"log": gbk_log()}, format="multipart")
    assert found.json()["evidence"][0]["text"] == LINE

    files = (
        f"/api/v1/incidents/{api.post('/api/v1/incidents/', {'title': 'x'}).json()['id']}/files/"
    )
    for encoding, status in (("klingon", 400), ("gbk", 201)):
        fields = {"file": gbk_log(), "kind": "log", "encoding": encoding}
        assert api.post(files, fields, format="multipart").status_code == status
    assert Evidence.objects.get().text == LINE
