"""The Prometheus files, by promtool."""

import yaml

from tests.deploy.programs import DEPLOY, run

FOLDER = DEPLOY / "prometheus"


def test_the_settings_are_valid_and_name_the_rules():
    assert "1 rule files found" in run("promtool", "check", "config", FOLDER / "prometheus.yaml")


def test_alerts_fire_on_trouble_and_not_on_near_misses():
    assert "SUCCESS" in run("promtool", "test", "rules", FOLDER / "alerts.test.yaml")


def test_every_alert_has_a_case_in_which_it_fires():
    [group] = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    cases = yaml.safe_load((FOLDER / "alerts.test.yaml").read_text())["tests"]
    fired = {
        check["alertname"]
        for case in cases
        for check in case["alert_rule_test"]
        if check.get("exp_alerts")
    }
    assert fired == {rule["alert"] for rule in group["rules"]}
