"""deploy/monitoring, read by promtool and held against what a fleet serves."""

import json
import subprocess

import yaml

from support.observability.monitoring import (
    ALERTS,
    DASHBOARD,
    FOLDER,
    OF_GENERATION,
    dashboard_queries,
    selections,
    unserved,
)
from support.programs import installed
from support.waiting import wait_until


def promtool(*arguments):
    done = subprocess.run([installed("promtool"), *arguments], cwd=FOLDER, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_prometheus_accepts_the_configuration_and_the_rules():
    assert "1 rule files found" in promtool("check", "config", "prometheus.yml")
    assert f"{len(ALERTS)} rules found" in promtool("check", "rules", "alerts.yml")


def test_each_alert_fires_in_its_case_and_is_documented():
    assert "SUCCESS" in promtool("test", "rules", "alerts.test.yml")
    for file in (FOLDER / "alerts.test.yml", FOLDER.parents[1] / "docs/operate.md"):
        assert [rule["alert"] for rule in ALERTS if rule["alert"] not in file.read_text()] == []


def test_prometheus_parses_every_query_of_the_dashboard(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query, _ in dashboard_queries()]
    rules = [{"record": f"query:{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in promtool("check", "rules", tmp_path / "queries.yml")


def test_panels_do_not_overlap():
    places = [panel["gridPos"] for panel in DASHBOARD["panels"]]
    cells = [(at["x"] + x, at["y"] + y) for at in places for x in range(at["w"]) for y in range(at["h"])]
    assert len(cells) == len(set(cells)) and max(cells)[0] < 24
    assert len({panel["id"] for panel in DASHBOARD["panels"]}) == len(places)


def test_the_fleet_serves_every_metric_and_label_that_is_asked_for(fleet):
    """test_openai_api.py checks those of text generation. Prometheus makes `up` itself."""
    (job,) = yaml.safe_load((FOLDER / "prometheus.yml").read_text())["scrape_configs"]
    assert [values for name, _, values in selections() if name == "up"] == [{"job": job["job_name"]}]

    def missing():
        return unserved(fleet.samples(), lambda name: name != "up" and not name.startswith(OF_GENERATION))

    # A model's capacity comes with a heartbeat.
    try:
        wait_until(lambda: not missing())
    finally:
        assert missing() == []
