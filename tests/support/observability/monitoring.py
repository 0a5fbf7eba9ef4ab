"""The queries in deploy/monitoring, and whether a fleet serves what they name."""

import json
import re
from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[3] / "deploy/monitoring"
DASHBOARD = json.loads((FOLDER / "grafana/dashboards/inferfleet.json").read_text())
ALERTS = [rule for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
OF_GENERATION = "inferfleet_llm_"

_WORDS = r"\b(?:and|unless|sum)\b|\b(?:by|on) \(.*?\)|\[.*?\]"


def dashboard_queries():
    """Each with the labels that its legend shows."""
    for panel in DASHBOARD["panels"]:
        for target in panel.get("targets", ()):
            yield target["expr"], re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
    for variable in DASHBOARD["templating"]["list"]:
        if found := re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]):
            yield found[1], [found[2]]


def selections():
    """Each metric that is asked for, the labels that it must have, and the values that it is compared with."""
    alerts = [(rule["expr"], re.findall(r"\$labels\.(\w+)", rule["annotations"]["summary"])) for rule in ALERTS]
    for query, shown in [*dashboard_queries(), *alerts]:
        grouped = [label for labels in re.findall(r"\b(?:by|on) \((.*?)\)", query) for label in labels.split(", ")]
        # Whatever is not a function, a number or a word of the language is a metric.
        for name, matchers in re.findall(r"\b([a-z]\w*)\b(?!\s*\()(\{.*?\})?", re.sub(_WORDS, "+", query)):
            matched = re.findall(r'(\w+)(=~|!?=)"(.*?)"', matchers)
            values = {label: value for label, operator, value in matched if operator != "=~"}
            yield name, {*shown, *grouped, *(label for label, _, _ in matched)}, values


def unserved(samples, is_expected):
    """What is asked of the metrics that `is_expected` picks, and is not among the samples."""
    asked = [selection for selection in selections() if is_expected(selection[0])]
    assert asked
    return [
        (name, labels, values)
        for name, labels, values in asked
        if not any(s.name == name and labels <= s.labels.keys() and values.items() <= s.labels.items() for s in samples)
    ]
