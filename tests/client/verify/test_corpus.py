import json

from tests.client.verify.saves import alarms
from trainkeep.verify import files_to_scan, judge_scans, scan_files, verify_checkpoint


def cases(shared, healthy):
    corpus = shared / "checkpoints" / "corpus"
    for case in json.loads((corpus / "cases.json").read_text()):
        if case["healthy"] == healthy:
            baseline = corpus / case["baseline"] if case["needs"] == "baseline" else None
            yield case, corpus / case["name"], baseline


def test_healthy_cases_raise_no_alarm_alone_or_against_themselves(shared):
    found = {}
    for case, path, _ in cases(shared, healthy=True):
        for baseline in (None, path):
            report = verify_checkpoint(path, baseline=baseline)
            assert report.format == case["format"]
            found[case["name"], baseline] = alarms(report)
    assert len(found) == 30
    assert {name: raised for name, raised in found.items() if raised} == {}


def test_broken_cases_are_caught_where_they_are_broken(shared, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    caught = 0
    for case, path, baseline in cases(shared, healthy=False):
        report = verify_checkpoint(path, baseline=baseline)
        errors = [finding for finding in report.findings if finding.severity == "error"]
        assert any(case["where"] in (error.file, error.tensor) for error in errors), case["name"]
        caught += 1
    assert caught == 20
    assert not list(tmp_path.iterdir())


def test_scans_made_one_file_at_a_time_give_the_same_report(shared):
    for _, path, baseline in [*cases(shared, healthy=True), *cases(shared, healthy=False)]:
        scans = [scan_files(path, [info.path])[0] for info in files_to_scan(path)]
        stored = json.loads(json.dumps(scans, allow_nan=False))
        whole = verify_checkpoint(path, baseline=baseline)
        assert judge_scans(path, stored, baseline=baseline) == whole
