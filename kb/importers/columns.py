"""The columns of a table of incidents, as we export them and as others name them."""

import re

from kb.fleet.budgets import TIMES
from kb.importers.tables import key_of

FORMAT = "trainkeep-incidents"
FORMAT_VERSION = 1
# In `cleared_at`: the node is not back, although the job has recovered.
STILL_DOWN = "down"

TIME_COLUMNS = (*TIMES, "suspect_since", "suspect_until", "created_at")
TEXT_COLUMNS = ("root_cause", "recovery_action", "signature", "advice", "created_by")
FLAG_COLUMNS = ("timeout_only", "game_day", "demo", "taints_nothing", "attempt_inferred")
COLUMNS = (
    *("id", "title", "cause", "kind", "status", "fleet", "run", "nodes"),
    *TIMES,
    *("cleared_at", "root_cause", "recovery_action", "remedy", "source", "step", "attempt_id"),
    *("suspect_since", "suspect_until", "signature", "advice", *FLAG_COLUMNS),
    *("merged_into", "budgets", "details", "created_at", "created_by"),
)

# Earlier names win, where a file has two for one column.
_OTHER_NAMES = {
    "id": "incident_id ticket ticket_id key number 编号",
    "title": "summary subject incident name description 标题",
    "cause": "category fault_type failure_type fault type 故障类型",
    "status": "state 状态",
    "fleet": "cluster 集群",
    "run": "run_name job job_name 任务",
    "nodes": "node node_list host hosts hostname node_name node_id server machine 节点",
    "occurred_at": "occurred started_at start_time start started failed_at datetime timestamp "
    "when date time 发生时间 开始时间",
    "detected_at": "detected 发现时间",
    "localized_at": "localized localised_at localised 定位时间",
    "restarted_at": "restarted 重启时间",
    "recovered_at": "recovered resolved_at ended_at end_time end ended resolved 恢复时间 结束时间",
    "cleared_at": "cleared repaired_at repaired",
    "root_cause": "reason 根因",
    "recovery_action": "resolution action fix 处理措施",
}
# For each known name: its column, and how far down that column's list it is.
NAMES = {
    key_of(name): (column, rank)
    for column in COLUMNS
    for rank, name in enumerate([column, *_OTHER_NAMES.get(column, "").split()])
}

# A spreadsheet runs a cell that starts like this. Quotes are counted so that escaping reverses.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")


def escape_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
