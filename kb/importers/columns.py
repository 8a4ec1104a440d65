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
# These hold a time for each node.
NODE_TIME_COLUMNS = ("cleared_at", "down_until")
FLAG_COLUMNS = ("timeout_only", "game_day", "demo", "taints_nothing", "attempt_inferred")
COLUMNS = (
    *("id", "title", "cause", "kind", "status", "fleet", "run", "nodes"),
    *TIMES,
    *("cleared_at", "root_cause", "recovery_action", "remedy", "source", "step", "attempt_id"),
    *("suspect_since", "suspect_until", "signature", "advice", *FLAG_COLUMNS),
    *("merged_into", "budgets", "details", "created_at", "created_by", "down_until"),
)

# The seconds in one of each, for a column of bare numbers.
DURATIONS = {
    "duration": None,
    "duration_seconds": 1,
    "duration_minutes": 60,
    "duration_hours": 3_600,
    "duration_days": 86_400,
}
PLACE_COLUMNS = ("rack", "switch")
# A column that is kept in the incident's details, and one that is left out.
KEEP, IGNORE = "other", "ignore"
# What a user can say that a column holds.
FIELDS = (*COLUMNS[:13], *DURATIONS, *PLACE_COLUMNS, *COLUMNS[13:], KEEP, IGNORE)


def _with_date_and_time(stems: str) -> str:
    """`start` gives `start_time`, `start_date`, `date_start` and so on."""
    forms = ["{}_time", "{}_date", "{}_date_time", "{}_at", "{}_on", "time_{}", "date_{}"]
    forms += ["{}_day", "time_of_{}", "date_of_{}"]
    return " ".join(form.format(stem) for stem in stems.split() for form in forms)


# Earlier names win, where a file has two for one column.
_OTHER_NAMES = {
    "id": "incident_id ticket ticket_id key number 编号",
    "title": "summary subject incident name description issue problem what_happened 标题",
    "cause": "category fault_type failure_type fault type failure component 故障类型",
    "status": "state 状态",
    "fleet": "cluster 集群",
    "run": "run_name job job_name 任务",
    "nodes": "node node_list host hosts hostname node_name node_id server machine "
    "affected_nodes affected_node affected_hosts affected_host affected_servers nodes_affected "
    "hosts_affected impacted_nodes impacted_hosts failed_node failed_nodes faulty_node "
    "faulty_nodes servers machines hostnames node_names 节点 故障节点 影响节点 主机",
    "occurred_at": "occurred started_at start_time start started failed_at datetime timestamp when "
    + _with_date_and_time("start started occurred begin failure fault incident event")
    + " date time day begin began outage_start incident_start down_since opened from"
    " 发生时间 开始时间 发生日期 开始日期 日期 时间",
    "detected_at": f"detected {_with_date_and_time('detected')} 发现时间",
    "localized_at": "localized localised_at localised 定位时间",
    "restarted_at": f"restarted {_with_date_and_time('restarted')} 重启时间",
    "recovered_at": "recovered resolved_at ended_at end_time end ended resolved "
    + _with_date_and_time("end ended recovered resolved restored finish finished closed")
    + " restored finish finished outage_end incident_end until 恢复时间 结束时间 恢复日期 结束日期",
    "cleared_at": "cleared repaired_at repaired",
    "root_cause": "reason 根因",
    "recovery_action": "resolution action fix action_taken 处理措施",
    "duration": "downtime outage_duration outage_length incident_duration elapsed time_to_repair "
    "time_to_recover time_to_resolve ttr 时长 持续时间 故障时长",
    "rack": "rack_id rack_name cabinet 机柜",
    "switch": "switch_name leaf leaf_switch 交换机",
}
# For each known name: its column, and how far down that column's list it is.
NAMES = {
    key_of(name): (column, rank)
    for column in (*COLUMNS, "duration", *PLACE_COLUMNS)
    for rank, name in reversed([*enumerate([column, *_OTHER_NAMES.get(column, "").split()])])
}

# A spreadsheet runs a cell that starts like this. Quotes are counted so that escaping reverses.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@＝＋－＠]|[\t\r\n])")


def escape_cell(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_cell(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text
